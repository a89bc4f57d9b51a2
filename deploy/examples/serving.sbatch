#!/bin/bash
# A service of two components, whose images are chosen only when the job has started.
# Usage: sbatch serving.sbatch ROUTER_IMAGE WORKER_IMAGE
#SBATCH --nodes=1
#SBATCH hetjob
#SBATCH --nodes=1
# shellcheck disable=SC2016 # what is in single quotes is expanded inside the containers
set -eu
router=$1 worker=$2
# The epilog removes the containers; this is for a cluster that has none.
trap 'enroot-lifecycle release' EXIT

# start NAME COMPONENT IMAGE [SRUN OPTIONS]: a step with its own directory at /mnt.
start() {
    local name=$1 component=$2 image=$3
    shift 3
    mkdir -p "$name"
    if [ "$image" = "$worker" ]; then
        # Every worker asks; it runs once on the node, and the others wait. Put your `pip install` here.
        enroot-lifecycle once --key tools --image "$image" --het-group="$component" --container-remap-root -- \
            sh -c 'echo installed >>/etc/tools'
    fi
    enroot-lifecycle srun --image "$image" --het-group="$component" --overlap --container-mounts="$PWD/$name:/mnt" "$@" -- \
        sh -c 'echo "uid $(id -u)" $(cat /etc/tools 2>/dev/null) >/mnt/report'
}

start router 0 "$router" --no-container-remap-root &
start metrics 0 "$router" --container-remap-root &
start prefill 1 "$worker" --container-remap-root &
start decode-1 1 "$worker" --no-container-remap-root &
start decode-2 1 "$worker" --no-container-remap-root &
for step in $(jobs -p); do wait "$step"; done

# The last line that this prints opens a shell in the workers' container, from any terminal.
enroot-lifecycle srun --print --image "$worker" --het-group=1 -- true | tail -n 1
# A service would now run until it is stopped.
until [ -e stop ]; do sleep 1; done
