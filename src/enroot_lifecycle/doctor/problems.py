"""Every kind of finding that `doctor` has, by its id."""

from enroot_lifecycle.site.finding import Finding, critical, warning
from enroot_lifecycle.site.includes import Setting

INSTALL = "run `enroot-lifecycle install`"
WIRE = f"{INSTALL}, and put the lines that it prints in slurm.conf"
# A kind has no fix here if each of its findings brings its own.
PROBLEMS = {
    "cluster-file-missing": warning(
        "the commands do not know this site's paths",
        "save the output of `enroot-lifecycle init`, and run `enroot-lifecycle install`",
    ),
    "disabled": warning("no container is made ahead or removed", "remove the file"),
    "hook-not-wired": critical("`Permission denied` from mkdir, or containers that stay for ever", WIRE),
    "hook-sourced": critical("the rest of the site's script never runs", WIRE),
    "hook-unrunnable": critical(
        "drained nodes, or `Permission denied`",
        "make it a file of mode 0755 with Unix line ends, or take it out of Slurm's way",
    ),
    "hook-out-of-date": warning("jobs follow other settings than the cluster file's", INSTALL),
    "hook-interpreter": critical(
        "the hooks do nothing, and say so only in syslog",
        "install the interpreter and the package here, or set hooks.python and install again",
    ),
    "hook-wipes-paths": critical(
        "the containers of a live job vanish",
        "take that part out of the script, or make it spare enroot's paths",
    ),
    "hook-duplicate": warning(
        "every job waits for work that is done twice", "take that part out of the script"
    ),
    "prolog-flags": warning(
        "a job's first srun fails while another node unpacks",
        "add Alloc,DeferBatch to PrologFlags, or set precreate.cold = false",
    ),
    "prolog-serial": warning(
        "one slow prolog holds up every job on the node",
        "take Serial out of PrologFlags, or set precreate.cold = false",
    ),
    "batch-start-timeout": warning(
        "a batch job is requeued while its image is unpacked",
        "raise BatchStartTimeout, or lower precreate.timeout",
    ),
    "hook-timeout": critical(
        "Slurm kills a slow hook, and drains the node",
        "raise Slurm's limit, or lower precreate.timeout or cleanup.epilog_timeout",
    ),
    "srun-gives-up": warning("srun and salloc give up on a job while its image is unpacked"),
    "slurm-not-found": warning(
        "every sweep fails with `cannot tell which jobs are live`",
        "set slurm.bin_dir and slurm.conf as `enroot-lifecycle init` prints them",
    ),
    "paths-hidden": critical(
        "jobs see neither their directories nor their containers",
        "move the path, or take its directory out of Dirs=",
    ),
    "mounts-hidden": critical("steps find their container empty"),
    "gres-cores": warning(
        "with --gpu-bind=single:1, all tasks bind to the first GPU", "have jobs use --gpu-bind=per_task:1"
    ),
    "version-too-old": warning(
        "the feature that the finding names fails, or does nothing", "upgrade, or do without the feature"
    ),
    "enroot-missing": critical("every container step fails", "install enroot, or set enroot.program"),
    "enroot-setting-ignored": warning("enroot acts as if the line were not there"),
    "enroot-setting-misread": warning("enroot uses another value than the line seems to give"),
    "path-differs": critical(
        "the hooks make and clean directories that enroot does not use",
        "give enroot.conf and the cluster file the same path",
    ),
    "path-under-logind": warning(
        "`mkdir /run/user/UID: Permission denied`, or files that vanish at logout",
        "use a path such as /run/enroot/user-$(id -u)",
    ),
    "data-in-home": warning(
        "`Stale file handle` where home directories are shared", "use a node-local data path"
    ),
    "data-shared": warning(
        "the second user of a container's name gets `.lock: Permission denied`",
        "give each user a data path: put $(id -u) in it",
    ),
    "cache-shared": warning(
        "the second user cannot import", "give each user a cache: put $(id -u) in its path"
    ),
    "restrict-dev": warning(
        "`No devices found.` in all tasks but one, with --gpus-per-task or --gpu-bind",
        "turn ENROOT_RESTRICT_DEV off",
    ),
    "slow-imports": warning(
        "imports are very slow, and look hung",
        "set ENROOT_SQUASH_OPTIONS -noI -noD -noF -noX -no-duplicates, or pyxis.importer = true",
    ),
    "apparmor-userns": critical(
        "containers do not start", "install enroot's apparmor.profile in /etc/apparmor.d, and load it"
    ),
    "userns-denied": critical(
        "containers do not start",
        "raise user.max_user_namespaces, and set kernel.unprivileged_userns_clone to 1 if it exists",
    ),
    "pyxis-missing": critical(
        "srun does not know --container-image", "install Pyxis, and name it in plugstack.conf"
    ),
    "plugstack-line": critical("a plugin is not loaded, or every srun fails", "correct the line"),
    "scope-differs": critical(
        "steps do not find the container that the prolog made",
        "give plugstack.conf and the cluster file the same container_scope",
    ),
    "pyxis-setting-differs": warning(
        "leftover imports stay, or the image cache is not used",
        "give plugstack.conf and the cluster file the same setting",
    ),
    "job-scope-drains": critical(
        "nodes drain when a job ends", "use container_scope=global, and let our epilog clean up"
    ),
    "entrypoint": warning("NGC images start slowly", "leave execute_entrypoint off"),
    "spank-prolog": warning(
        "the container of sbatch --container-name is not made before the job starts,"
        " and the log does not say so",
        "have jobs request containers with --comment, or do without that plugin",
    ),
    "directory-blocked": critical("`Permission denied` from mkdir, for all users but one"),
    "data-on-network": critical(
        "`Stale file handle`; nothing is made ahead or removed",
        "use a node-local data path, and share only the cache and the .sqsh files",
    ),
    "data-in-ram": warning(
        "jobs are killed for memory that containers hold",
        "put the data path, or at least paths.store, on a disk",
    ),
    "data-noexec": critical(
        "every container step fails with `Permission denied`",
        "move the data path, or mount its file system without noexec",
    ),
    "temp-no-whiteouts": warning(
        "imports fail with `failed to create ovlfs whiteout`", "put ENROOT_TEMP_PATH on ext4, XFS or tmpfs"
    ),
    "no-overlays": warning(
        "every container is unpacked anew",
        "set paths.store to a directory that only root can change, on ext4, XFS or tmpfs",
    ),
    "trusted-unavailable": warning(
        "the first use of a trusted image waits for its unpacking",
        "use Linux 6.2 or later, with the squashfs and loop modules",
    ),
    "store-elsewhere": warning(
        "images, and what containers write, fill the disk of paths.state",
        "give the directories above the data path to root and set their sticky bit, or set paths.store",
    ),
    "store-stranded": warning(
        "its containers are not removed, nor mounted again after a boot",
        "give the directories above it to root, with the sticky bit if users write there",
    ),
    "pyxis-runtime-missing": warning(
        "steps of the running jobs fail with `couldn't mkdir`",
        "make the directory, and exclude it from systemd-tmpfiles and other cleaners",
    ),
    "pyxis-runtime-parent": critical(
        "slurmd does not start", "have it made at boot, before slurmd starts, or choose another runtime_path"
    ),
    "pyxis-runtime-small": warning(
        "`No space left on device` while importing", "put Pyxis's runtime_path on a larger file system"
    ),
    "confinement-lacking": warning(
        "an import or an unpacking can take more than its share, reach a GPU, or outlive the job",
        "mount the cgroup controllers writable under /sys/fs/cgroup, and let root make namespaces",
    ),
    "lazy-unavailable": warning(
        "the first use of an image waits for its unpacking",
        "put a current squashfuse_ll in /usr/local/bin or /usr/bin, and load the fuse module",
    ),
    "cache-unusable": warning(
        "every job imports its image again",
        "make each user's directory, or put them all in a new one of mode 1777, as `init --shared` does",
    ),
    "cache-abandoned": warning(
        "its images take space for ever", "delete the old caches, once no node's cluster file names them"
    ),
    "reports-unusable": warning(
        "login nodes have no answers, and `keep --nodes` fails",
        "make paths.reports a directory of mode 1777, as `init --shared` does",
    ),
    "sweeper-not-scheduled": warning("the containers of crashed jobs are never removed", INSTALL),
    "sweeper-not-running": warning(
        "the containers of crashed jobs are never removed",
        "check that cron or the timer runs, and run `enroot-lifecycle sweep` to see why it fails",
    ),
    "wrapper-not-found": warning(
        "every step unpacks its own copy, and steps that share a name race",
        "run `enroot-lifecycle install`, and restart slurmd if it says so",
    ),
    "epilog-misses-wrapper": warning("every container is unpacked into a plain directory", INSTALL),
    "service-not-answering": warning(
        "every step unpacks its own copy",
        "run `enroot-lifecycle install`, and read `journalctl -u enroot-lifecycle`",
    ),
    "service-out-of-date": warning(
        "the service and the hooks run different releases",
        "run `enroot-lifecycle install`, which restarts the service",
    ),
    "package-closed": warning(
        "every step imports and unpacks its own copy",
        "install the package again with umask 022, where users can reach it",
    ),
    "smoke-failed": critical(
        "a job that asks for a container does not get it, or leaves it behind",
        "fix the other findings, and read `enroot-lifecycle log`",
    ),
}


def finding(id: str, place: Setting | str, message: str, fix: str = "", line: int | None = None) -> Finding:
    """`place` is a setting or a file. `fix` is for a case that has a better one than its kind."""
    file, line = (place, line) if isinstance(place, str) else (place.file, place.line)
    severity, symptom, usual_fix = PROBLEMS[id]
    return Finding(id, severity, file, line, message, symptom, fix or usual_fix)
