# Each command, with its output and status, must read the same on stock Pyxis and through the wrapper.
try() { echo "\$ $*"; "$@" 2>&1 | grep -v '^srun: \|^slurmstepd.*pyxis: *\(\[INFO\|$\)'; echo "status ${PIPESTATUS[0]}"; }
step() { srun --overlap "$@"; }
new() { step --container-image=./image.sqsh "$@"; }
quietly() { "$@" >>unshown 2>&1; }
running() { enroot list -f | awk 'NR > 1 && $1 ~ /^pyxis/ { print $1, ($2 ~ /^[0-9]+$/) }'; }
beside() { enroot exec "$(enroot list -f | awk -v box=$box '$1 == box { print $2 }')" "$@"; }
# The real enroot fails to delete a mount point, once it has emptied it.
deleting() { PATH=$DELETERS_PATH enroot "$@"; }
box=pyxis_box; [ "$SCOPE" = global ] || box=pyxis_${SLURM_JOB_ID}_box
try new sh -c 'id -u; ls -A /; stat -c "%a %u %g" / /tmp; stat -c "%a %u %g %h" /etc/passwd; touch /etc/x'
try new --container-remap-root --container-writable sh -c 'id -u; stat -c %u:%g /etc; touch /etc/x; mv /home /moved; ls -d /moved'
try new --container-readonly touch /etc/x
try new sh -c 'exit 7'
try quietly step --container-image=./missing.sqsh true
try quietly step --container-image=/etc/passwd true
try quietly step --container-name=box true
try new --container-name=box:create --container-writable sh -c 'echo kept >/etc/kept; rm /bin/vi'
try quietly new --container-name=box:create true
try quietly step --container-name=box:exec true
try step --container-image=./missing.sqsh --container-name=box cat /etc/kept
try running
step --container-name=box --container-mounts=$PWD:/mnt sh -c 'echo first >/tmp/note; touch /mnt/up; until [ -e /mnt/down ]; do sleep 0.05; done' &
until [ -e up ]; do sleep 0.05; done
try running
try step --container-name=box:exec cat /tmp/note
try step --container-name=box --container-mounts=/etc:/mnt ls /mnt/up
try step --container-name=box:no_exec ls /tmp
try beside cat /tmp/note
touch down; wait; rm up down
try enroot start $box cat /etc/kept
try quietly enroot export -f -o exported.sqsh $box
try sh -c 'unsquashfs -lls exported.sqsh | awk "{ print \$1, \$2, \$6 }" | cksum'
# By a child: the SIGCHLD of Pyxis's helper can interrupt busybox's shell while any overlay copies the file up.
try quietly step --container-image=./exported.sqsh --container-writable --container-save=./exported.sqsh sh -c 'echo again | tee -a /etc/kept'
try step --container-image=./exported.sqsh sh -c 'cat /etc/kept; ls /bin/vi'
try quietly enroot create --name $box image.sqsh
try quietly deleting create -f --name $box exported.sqsh
try enroot list
try step --container-name=box cat /etc/kept
try deleting remove -f $box
try quietly step --container-name=box true
try enroot list
try quietly enroot remove $box
try new --container-name=box ls /etc/kept
try deleting remove -f $box
rm exported.sqsh
