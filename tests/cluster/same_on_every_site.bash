# What this prints must be the same on stock Pyxis and with us. It runs in a directory of its own.
try() { echo "\$ $1"; "${@:2}" 2>&1 | grep -v '^srun: '; echo "status ${PIPESTATUS[0]}"; }
step() { srun --overlap --container-mounts="$PWD:/mnt" "$@"; }
new() { step --container-image=../image.sqsh --container-writable "$@"; }
listing() { (cd "$1" && find . -printf '%y %m %p\n' | sort | cksum && cat etc/note); }
ours() { enroot list | grep -c "^$box$"; }
box=pyxis_box
[ "$SCOPE" = global ] || box=pyxis_${SLURM_JOB_ID}_box
path=$DATA/$box
# Under container_scope=job a name is the job's, and a job's container is a link.
files=$path
[ "$SCOPE" = global ] || files=$path/.

# Three steps run side by side until the test has let another user run theirs.
stay='echo $0 >/etc/note; echo $0 >/var/run/note; id -u; stat -c "%a %u" / /etc/passwd; ls /bin | wc -l
    awk "\$5 == \"/\" { print \$(NF-2) }" /proc/self/mountinfo >/mnt/$0.kind; mv /mnt/$0.kind /mnt/$0.up
    until [ -e /mnt/down ]; do sleep 0.1; done'
try unnamed new sh -c "$stay" unnamed >1.out &
try named new --container-name=box sh -c "$stay" named >2.out &
try job-named new --container-name="t_$SLURM_JOB_ID" --container-save=./saved.sqsh sh -c "$stay" job-named >3.out &
until [ -e beside ]; do sleep 0.1; done
try attach step --container-name=box:exec cat /var/run/note
touch down
wait
grep -hv 'pyxis: exported' ./?.out
try saved unsquashfs -cat saved.sqsh etc/note

try cp cp -a "$files" copy
try copy listing copy
try tar bash -c 'set -o pipefail; tar -C "${0%/*}" -c "${0##*/}" | tar -t | wc -l' "$files"
try du bash -c 'du -s --inodes "$0" | cut -f1' "$files"
if [ "$SCOPE" = global ]; then
    # From one disk to another. It may complain of a mount point, once the files have arrived.
    mv "$path" moved 2>/dev/null
    try moved listing moved
    try anew new --container-name=box sh -c 'ls /bin | wc -l; ls /etc/note'
fi
try listed ours
try remove enroot remove -f "$box"
try listed ours
