# What a job of the soak does. It is given $scope, $image, $turns and $copy, $delete and $box for its story.
# A line that starts with "@" is for checks.py: a deed with its status and times, or a WRONG result.
data=/var/lib/enroot/user-$UID
run=${SLURM_RESTART_COUNT:-0}
token=$SLURM_JOB_ID.$run
echo "@ start $EPOCHREALTIME $SLURM_JOB_NODELIST"

# try DEED COMMAND...
try() {
    local began=$EPOCHREALTIME status
    said=$("${@:2}" 2>&1)
    status=$?
    echo "@ did $1 $status $began $EPOCHREALTIME $SLURMD_NODENAME ${said//$'\n'/ | }"
    return $status
}
wrong() { echo "@ WRONG $EPOCHREALTIME $*"; }

# Inside a container. It fails unless all of the image is there, and stays there.
watch="for turn in \$(seq $turns); do [ \"\$(ls /bin | wc -l)\" = \"\$(cat /var/deep/count)\" -a -s /etc/rc ] ||
    { echo PARTIAL; exit 1; }; sleep 0.2; done"
step() { srun --overlap --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" "$@"; }

# Stand-ins for containers that Pyxis would have unpacked, which no sweep may take from a live job.
plant() {
    local name names="pyxis_$SLURM_JOB_ID.4294967291 pyxis_$SLURM_JOB_ID.99"
    if [ "$scope" = job ]; then
        names=pyxis_${SLURM_JOB_ID}_$SLURM_JOB_ID.99
    # Only the prolog's record tells this one from a named container.
    elif [ -s /var/lib/enroot-lifecycle/users/$UID/$SLURM_JOB_ID.*.live ]; then
        names+=" pyxis_llm_$SLURM_JOB_ID"
    fi
    for name in $names; do
        mkdir -p "$data/$name/etc" && touch "$data/$name/"{etc/passwd,.lock} && own+=" $name"
    done
    [ ! -e "$data/$(on_disk "main_$SLURM_JOB_ID")" ] || own+=" $(on_disk "main_$SLURM_JOB_ID")"
} 2>/dev/null

look() {
    for name in $own; do [ -e "$data/$name/etc/passwd" ] || wrong "$name has gone"; done
}

on_disk() { if [ "$scope" = job ]; then echo "pyxis_${SLURM_JOB_ID}_$1"; else echo "pyxis_$1"; fi; }

# The ledger of a named container lists the writes to it that a step has acknowledged.
choose() {
    name=$1
    [ "$scope" = global ] || name=$1-$run
    path=$data/$(on_disk "$name")
    ledger=ledgers/$SLURMD_NODENAME.$UID.${path##*/}
    touch "$ledger"
}

write() {
    local known
    known=$(<"$ledger")
    try write step --container-image="$image" --container-name="$name:no_exec" --container-writable \
        sh -c "$watch; echo $token >>/etc/jobs && cat /etc/jobs" || return
    echo "$token" >>"$ledger"
    for each in $known; do
        [[ $'\n'$said$'\n' == *$'\n'$each$'\n'* ]] || wrong "$name lacks the write of $each"
    done
}

is_whole() {
    local programs=("$1"/bin/*)
    [ ! -L "$1" ] && [ ${#programs[@]} = "$(<"$1/var/deep/count")" ] && cmp -s tree/bin/busybox "$1/bin/busybox" &&
        ! grep -qvxFf "$1/etc/jobs" "$ledger" && [ -s "$1/etc/jobs" ]
} 2>/dev/null

# Where a mount point stays behind, these fail. Either way, the name must then give a new container.
by_wrapper() { enroot remove -f "${path##*/}"; }
by_enroot() { "$real_enroot" remove -f "${path##*/}" || [ -z "$(ls -A "$path")" ]; }
by_rm() { rm -rf "$path" || [ -z "$(ls -A "$path")" ]; }

# Until `deleted`, the container may be in any state, on stock too.
deleting() { touch "$ledger.deleting"; }
deleted() { : >"$ledger" && rm "$ledger.deleting"; }
# The service may free an emptied name at any moment, and enroot fails on a name that is free.
is_free() { [ ! -e "$path" ] && [ ! -L "$path" ]; }
free_the_name() { by_wrapper || is_free; }
clear_up() {
    is_free || try remove free_the_name || return
    deleted
}

copy_cp() { cp -a "$source" "$spare/copy"; }
copy_tar() { mkdir "$spare/copy" && tar -C "${source%/*}" -c "${source##*/}" | tar -C "$spare/copy" -x --strip-components=1; }

# The stories. Each job has one.

nothing() { for ((turn = 0; turn < turns; turn++)); do sleep 0.2 && look; done; }

unnamed() { try unnamed srun --container-image="$image" sh -c "$watch"; }

requested() {
    [[ $own != *main* ]] || try requested step --container-name="main_$SLURM_JOB_ID:no_exec" sh -c "$watch"
}

# Any number of the user's jobs write to this one at once, and nobody deletes it.
lasting() {
    choose lasting
    write
}

# One job at a time has a box, which it finds as the last one left it.
take_a_box() {
    choose "$box"
    exec 9>"$ledger.lock"
    flock --nonblock 9 || return
    [ ! -e "$ledger.deleting" ] || clear_up || return
    # Only a job's own container is a link.
    source=$path
    [ "$scope" = global ] || source=$path/.
    spare=/mnt/local/spare/$token
    [ -s "$ledger" ] || write
}

# After a boot, with the service late and the prolog killed, the name refuses every reader until it is mounted.
reopen() { [ ! -d "$path" ] || [ -r "$path" ] || try reopen step --container-name="$name:no_exec" true; }

copied() {
    take_a_box && reopen && mkdir "$spare" || return
    if try "copy_$copy" "copy_$copy"; then is_whole "$spare/copy" || wrong "the $copy of $name is not whole"; fi
    rm -rf "$spare"
}

anew() {
    write || return
    [ "${said##*$'\n'}" = "$token" ] && [ "$(<"$path/etc/jobs")" = "$token" ] || wrong "$name is not new: $said"
}

moved() {
    take_a_box && mkdir "$spare" || return
    deleting
    # It may refuse, so only the files count.
    try move sh -c 'mv "$0" "$1" || true' "$path" "$spare/moved"
    local there=$spare/moved
    [ "$scope" = global ] || there+=/.
    if reopen; then is_whole "$there" || is_whole "$source" || wrong "the move of $name lost files"; fi
    rm -rf "$spare"
    clear_up && anew
}

removed() {
    take_a_box || return
    deleting
    try "remove_$delete" "by_$delete" && deleted && anew
}

removed_in_use() {
    take_a_box || return
    deleting
    try doomed step --container-name="$name:no_exec" sh -c "$watch; $watch" &
    sleep "0.$((turns + 3))"
    "by_$delete" >/dev/null 2>&1
    wait
    clear_up && anew
}
