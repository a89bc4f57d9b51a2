"""Every kind of finding that `doctor` has."""

from enroot_lifecycle.site.finding import Problem

ALL: list[Problem] = []


def _problem(severity: str, name: str, symptom: str, fix: str) -> Problem:
    ALL.append(Problem(name, severity, symptom, fix))
    return ALL[-1]


CLUSTER_FILE_MISSING = _problem(
    "warning",
    "cluster-file-missing",
    "the commands do not know this site's paths",
    "save the output of `enroot-lifecycle init`, and run `enroot-lifecycle install`",
)
DISABLED = _problem("warning", "disabled", "no container is made ahead or removed", "remove the file")
HOOK_NOT_WIRED = _problem(
    "critical",
    "hook-not-wired",
    "`Permission denied` from mkdir, or containers that stay for ever",
    "run `enroot-lifecycle install`, and put the lines that it prints in slurm.conf",
)
HOOK_SOURCED = _problem(
    "critical",
    "hook-sourced",
    "the rest of the site's script never runs",
    "run `enroot-lifecycle install`, and put the lines that it prints in slurm.conf",
)
HOOK_UNRUNNABLE = _problem(
    "critical",
    "hook-unrunnable",
    "drained nodes, or `Permission denied`",
    "make it a file of mode 0755 with Unix line ends, or take it out of Slurm's way",
)
HOOK_OUT_OF_DATE = _problem(
    "warning",
    "hook-out-of-date",
    "jobs follow other settings than the cluster file's",
    "run `enroot-lifecycle install`",
)
HOOK_INTERPRETER = _problem(
    "critical",
    "hook-interpreter",
    "the hooks do nothing, and say so only in syslog",
    "install the interpreter and the package here, or set hooks.python and install again",
)
HOOK_WIPES_PATHS = _problem(
    "critical",
    "hook-wipes-paths",
    "the containers of a live job vanish",
    "take that part out of the script, or make it spare enroot's paths",
)
HOOK_DUPLICATE = _problem(
    "warning",
    "hook-duplicate",
    "every job waits for work that is done twice",
    "take that part out of the script",
)
PROLOG_FLAGS = _problem(
    "warning",
    "prolog-flags",
    "a job's first srun fails while another node unpacks",
    "add Alloc,DeferBatch to PrologFlags, or set precreate.cold = false",
)
PROLOG_SERIAL = _problem(
    "warning",
    "prolog-serial",
    "one slow prolog holds up every job on the node",
    "take Serial out of PrologFlags, or set precreate.cold = false",
)
BATCH_START_TIMEOUT = _problem(
    "warning",
    "batch-start-timeout",
    "a batch job is requeued while its image is unpacked",
    "raise BatchStartTimeout, or lower precreate.timeout",
)
HOOK_TIMEOUT = _problem(
    "critical",
    "hook-timeout",
    "Slurm kills a slow hook, and drains the node",
    "raise Slurm's limit, or lower precreate.timeout or cleanup.epilog_timeout",
)
SRUN_GIVES_UP = _problem(
    "warning",
    "srun-gives-up",
    "srun and salloc give up on a job while its image is unpacked",
    "lower precreate.timeout, or raise ResumeTimeout",
)
SLURM_NOT_FOUND = _problem(
    "warning",
    "slurm-not-found",
    "every sweep fails with `cannot tell which jobs are live`",
    "set slurm.bin_dir and slurm.conf as `enroot-lifecycle init` prints them",
)
PATHS_HIDDEN = _problem(
    "critical",
    "paths-hidden",
    "jobs see neither their directories nor their containers",
    "move the path, or take its directory out of Dirs=",
)
MOUNTS_HIDDEN = _problem(
    "critical",
    "mounts-hidden",
    "steps find their container empty",
    'set Shared=true in job_container.conf, or precreate.strategy = "extract"',
)
GRES_CORES = _problem(
    "warning",
    "gres-cores",
    "with --gpu-bind=single:1, all tasks bind to the first GPU",
    "have jobs use --gpu-bind=per_task:1",
)
VERSION_TOO_OLD = _problem(
    "warning",
    "version-too-old",
    "the feature that the finding names fails, or does nothing",
    "upgrade, or do without the feature",
)
ENROOT_MISSING = _problem(
    "critical", "enroot-missing", "every container step fails", "install enroot, or set enroot.program"
)
ENROOT_SETTING_IGNORED = _problem(
    "warning", "enroot-setting-ignored", "enroot acts as if the line were not there", "correct the line"
)
ENROOT_SETTING_MISREAD = _problem(
    "warning",
    "enroot-setting-misread",
    "enroot uses another value than the line seems to give",
    "correct the line",
)
PATH_DIFFERS = _problem(
    "critical",
    "path-differs",
    "the hooks make and clean directories that enroot does not use",
    "give enroot.conf and the cluster file the same path",
)
PATH_UNDER_LOGIND = _problem(
    "warning",
    "path-under-logind",
    "`mkdir /run/user/UID: Permission denied`, or files that vanish at logout",
    "use a path such as /run/enroot/user-$(id -u)",
)
DATA_IN_HOME = _problem(
    "warning",
    "data-in-home",
    "`Stale file handle` where home directories are shared",
    "use a node-local data path",
)
DATA_SHARED = _problem(
    "warning",
    "data-shared",
    "the second user of a container's name gets `.lock: Permission denied`",
    "give each user a data path: put $(id -u) in it",
)
CACHE_SHARED = _problem(
    "warning",
    "cache-shared",
    "the second user cannot import",
    "give each user a cache: put $(id -u) in its path",
)
RESTRICT_DEV = _problem(
    "warning",
    "restrict-dev",
    "`No devices found.` in all tasks but one, with --gpus-per-task or --gpu-bind",
    "turn ENROOT_RESTRICT_DEV off",
)
SLOW_IMPORTS = _problem(
    "warning",
    "slow-imports",
    "imports are very slow, and look hung",
    "set ENROOT_SQUASH_OPTIONS -noI -noD -noF -noX -no-duplicates, or pyxis.importer = true",
)
APPARMOR_USERNS = _problem(
    "critical",
    "apparmor-userns",
    "containers do not start",
    "install enroot's apparmor.profile in /etc/apparmor.d, and load it",
)
USERNS_DENIED = _problem(
    "critical",
    "userns-denied",
    "containers do not start",
    "raise user.max_user_namespaces, and set kernel.unprivileged_userns_clone to 1 if it exists",
)
PYXIS_MISSING = _problem(
    "critical",
    "pyxis-missing",
    "srun does not know --container-image",
    "install Pyxis, and name it in plugstack.conf",
)
PLUGSTACK_LINE = _problem(
    "critical", "plugstack-line", "a plugin is not loaded, or every srun fails", "correct the line"
)
SCOPE_DIFFERS = _problem(
    "critical",
    "scope-differs",
    "steps do not find the container that the prolog made",
    "give plugstack.conf and the cluster file the same container_scope",
)
PYXIS_SETTING_DIFFERS = _problem(
    "warning",
    "pyxis-setting-differs",
    "leftover imports stay, or the image cache is not used",
    "give plugstack.conf and the cluster file the same setting",
)
JOB_SCOPE_DRAINS = _problem(
    "critical",
    "job-scope-drains",
    "nodes drain when a job ends",
    "use container_scope=global, and let our epilog clean up",
)
ENTRYPOINT = _problem("warning", "entrypoint", "NGC images start slowly", "leave execute_entrypoint off")
SPANK_PROLOG = _problem(
    "warning",
    "spank-prolog",
    "the container of sbatch --container-name is not made before the job starts, and the log does not say so",
    "have jobs request containers with --comment, or do without that plugin",
)
DIRECTORY_BLOCKED = _problem(
    "critical",
    "directory-blocked",
    "`Permission denied` from mkdir, for all users but one",
    "give the directory to root, and let all users through it",
)
DATA_ON_NETWORK = _problem(
    "critical",
    "data-on-network",
    "`Stale file handle`; nothing is made ahead or removed",
    "use a node-local data path, and share only the cache and the .sqsh files",
)
DATA_IN_RAM = _problem(
    "warning",
    "data-in-ram",
    "jobs are killed for memory that containers hold",
    "put the data path, or at least paths.store, on a disk",
)
DATA_NOEXEC = _problem(
    "critical",
    "data-noexec",
    "every container step fails with `Permission denied`",
    "move the data path, or mount its file system without noexec",
)
TEMP_NO_WHITEOUTS = _problem(
    "warning",
    "temp-no-whiteouts",
    "imports fail with `failed to create ovlfs whiteout`",
    "put ENROOT_TEMP_PATH on ext4, XFS or tmpfs",
)
NO_OVERLAYS = _problem(
    "warning",
    "no-overlays",
    "every container is unpacked anew",
    "set paths.store to a directory that only root can change, on ext4, XFS or tmpfs",
)
TRUSTED_UNAVAILABLE = _problem(
    "warning",
    "trusted-unavailable",
    "the first use of a trusted image waits for its unpacking",
    "use Linux 6.2 or later, with the squashfs and loop modules",
)
STORE_ELSEWHERE = _problem(
    "warning",
    "store-elsewhere",
    "images, and what containers write, fill the disk of paths.state",
    "give the directories above the data path to root and set their sticky bit, or set paths.store",
)
STORE_STRANDED = _problem(
    "warning",
    "store-stranded",
    "its containers are not removed, nor mounted again after a boot",
    "give the directories above it to root, with the sticky bit if users write there",
)
PYXIS_RUNTIME_MISSING = _problem(
    "warning",
    "pyxis-runtime-missing",
    "steps of the running jobs fail with `couldn't mkdir`",
    "make the directory, and exclude it from systemd-tmpfiles and other cleaners",
)
PYXIS_RUNTIME_PARENT = _problem(
    "critical",
    "pyxis-runtime-parent",
    "slurmd does not start",
    "have it made at boot, before slurmd starts, or choose another runtime_path",
)
PYXIS_RUNTIME_SMALL = _problem(
    "warning",
    "pyxis-runtime-small",
    "`No space left on device` while importing",
    "put Pyxis's runtime_path on a larger file system",
)
CONFINEMENT_LACKING = _problem(
    "warning",
    "confinement-lacking",
    "an import or an unpacking can take more than its share, reach a GPU, or outlive the job",
    "mount the cgroup controllers writable under /sys/fs/cgroup, and let root make namespaces",
)
LAZY_UNAVAILABLE = _problem(
    "warning",
    "lazy-unavailable",
    "the first use of an image waits for its unpacking",
    "put a current squashfuse_ll in /usr/local/bin or /usr/bin, and load the fuse module",
)
SWEEPER_NOT_SCHEDULED = _problem(
    "warning",
    "sweeper-not-scheduled",
    "the containers of crashed jobs are never removed",
    "run `enroot-lifecycle install`",
)
SWEEPER_NOT_RUNNING = _problem(
    "warning",
    "sweeper-not-running",
    "the containers of crashed jobs are never removed",
    "check that cron or the timer runs, and run `enroot-lifecycle sweep` to see why it fails",
)
WRAPPER_NOT_FOUND = _problem(
    "warning",
    "wrapper-not-found",
    "every step unpacks its own copy, and steps that share a name race",
    "run `enroot-lifecycle install`, and restart slurmd if it says so",
)
EPILOG_MISSES_WRAPPER = _problem(
    "warning",
    "epilog-misses-wrapper",
    "every container is unpacked into a plain directory",
    "run `enroot-lifecycle install`",
)
SERVICE_NOT_ANSWERING = _problem(
    "warning",
    "service-not-answering",
    "every step unpacks its own copy",
    "run `enroot-lifecycle install`, and read `journalctl -u enroot-lifecycle`",
)
SERVICE_OUT_OF_DATE = _problem(
    "warning",
    "service-out-of-date",
    "the service and the hooks run different releases",
    "run `enroot-lifecycle install`, which restarts the service",
)
PACKAGE_CLOSED = _problem(
    "warning",
    "package-closed",
    "every step imports and unpacks its own copy",
    "install the package again with umask 022, where users can reach it",
)
SMOKE_FAILED = _problem(
    "critical",
    "smoke-failed",
    "a job that asks for a container does not get it, or leaves it behind",
    "mend the other findings, and read `enroot-lifecycle log`",
)
