"""`lint` on job scripts."""

import contextlib
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enroot_lifecycle.errors import BadInput
from enroot_lifecycle.lint import checks as lint
from enroot_lifecycle.lint import flow, job_script
from enroot_lifecycle.lint.checks import check_file
from enroot_lifecycle.lint.problems import PROBLEMS
from enroot_lifecycle.site import shell
from harness.manual import findings_of
from harness.node_image import run
from harness.product import CHECKOUT

STEP = "srun -n 1 --container-name=main_$SLURM_JOB_ID"
REQUEST = "#SBATCH --comment=enroot:main=./a.sqsh\n"
IMAGE = "--container-image=./a.sqsh"
NAMED = "NAME=x_$SLURM_JOB_ID\n"
JOINING = "srun --overlap --container-name=$NAME --container-mounts"


def found(tmp_path, body):
    (script := tmp_path / "job.sh").write_bytes(f"#!/bin/bash\n{body}".encode())
    return [(finding.id, finding.line) for finding in check_file(str(script))]


@pytest.mark.parametrize(
    ("body", "name", "line"),
    [
        ("#SBATCH --container-image=registry.example#team/img:1", "image-cut-off", 2),
        ("#SBATCH -N 2 --container-image\tregistry.example#team/img:1\n", "image-cut-off", 2),
        ("#SBATCH --container-image=model.sqsh # mine\n", "image-not-a-path", 2),
        ("srun -N 1 --mpi pmix \\\n  --container-image 'model.sqsh' true\n", "image-not-a-path", 3),
        ("#SBATCH --comment=enroot:main=model.sqsh\n", "image-not-a-path", 2),
        ("export ENROOT_DATA_PATH=/scratch/$USER\n", "variable-dropped", 2),
        ("ENROOT_CACHE_PATH=/x srun true\n", "variable-dropped", 2),
        ("#SBATCH --export=ALL,ENROOT_DATA_PATH=/x\n", "variable-dropped", 2),
        ("#SBATCH --comment=enroot:main=nvcr.io#nvidia/x\n", "request-cut-off", 2),
        ("#SBATCH --extra=enroot:main\n", "request-malformed", 2),
        ('#SBATCH --comment="enroot:a/b=/x.sqsh"\n', "request-malformed", 2),
        ("#SBATCH --comment=enroot:main=$HOME/x.sqsh\n", "request-malformed", 2),
        ("#SBATCH -a 0-9\nsrun --container-name=train true\n", "array-fixed-name", 3),
        (f"{STEP} a &\n{STEP} b &\nwait\n", "shared-name", 3),
        (f"for i in 1 2; do\n  {STEP} a | tee log &\ndone\n", "shared-name", 3),
        ("set -e\n#SBATCH --comment=enroot:main=/x.sqsh\n", "directive-ignored", 3),
        ("export ENROOT_RESTRICT_DEV=y\nsrun --gpus-per-task=1 true\n", "gpu-binding", 3),
        (f"{REQUEST}#SBATCH --comment=enroot:db=./b.sqsh\n", "request-overridden", 2),
        ("#SBATCH --comment=enroot:a=./a.sqsh enroot:b=./b.sqsh\n", "request-unquoted", 2),
        ("#SBATCH --container-name=main_$SLURM_JOB_ID\n", "directive-variable", 2),
        (f"{REQUEST}srun --container-name=main:no_exec true\n", "label-as-name", 3),
        ("timeout 5 srun --container-image=model.sqsh a\n", "image-not-a-path", 2),
        ('A=1 nice -n 5 timeout -s KILL "$T" srun --container-image=m.sqsh a\n', "image-not-a-path", 2),
        (f"cat <<X\n{REQUEST}X\n{REQUEST}", "directive-ignored", 5),
        ("true\r\n", "script-encoding", 2),
        ("srun -l \\\n  -N1 \\ \n  --container-image=./a.sqsh a\n", "stray-blank", 3),
        ("srun -l\\\t# why\n  --container-image=./a.sqsh a\n", "stray-blank", 2),
        ("#SBATCH\xa0--container-image=./a.sqsh\n", "stray-blank", 2),
        ("srun -l\xa0--container-image=./a.sqsh a\n", "stray-blank", 2),
        ("export ENROOT_DATA_PATH=/raid/enroot\n", "variable-dropped", 2),
        ("srun --container-image=~/m.sqsh a\n", "image-not-a-path", 2),
        ("srun --container-image=m_$VERSION.sqsh a\n", "image-not-a-path", 2),
        ("srun --reboot -l --propagate --container-image=m.sqsh a\n", "image-not-a-path", 2),
        ("export PYXIS_CONTAINER_IMAGE=m.sqsh\nsrun a\n", "image-not-a-path", 2),
        ("PYXIS_CONTAINER_IMAGE=m.sqsh srun a\n", "image-not-a-path", 2),
        ('I=m.sqsh\nsbatch --comment="enroot:main=$I" job\n', "image-not-a-path", 3),
        ("#SBATCH --container-mounts=$HOME:/mnt\n", "directive-variable", 2),
        ("#SBATCH --container-mounts=/a:/a,/home/${USER}:/mnt\n", "directive-variable", 2),
        ("#SBATCH --container-mounts=/a:$HOME\n#SBATCH --container-mounts=/b\n", "directive-variable", 2),
        ("#SBATCH --container-mounts=~/data:/data\n", "directive-variable", 2),
        ("#SBATCH --container-workdir=$(pwd)\n", "directive-variable", 2),
        ("#SBATCH --container-save=./%j.sqsh\n", "directive-variable", 2),
        ("#SBATCH --container-image=~/m.sqsh\n", "directive-variable", 2),
        ("srun '--container-name=main_$SLURM_JOB_ID:no_exec' a\n", "variable-quoted", 2),
        ("A='--container-mounts=$PWD:/w'\nsrun $A a\n", "variable-quoted", 3),
        (f"{REQUEST}srun --container-name=mian_$SLURM_JOB_ID a\n", "name-unknown", 3),
        (f"{REQUEST}N=other_${{SLURM_JOBID}}\nsrun --container-name=$N:no_exec $CMD\n", "name-unknown", 4),
        (f"{REQUEST}srun --container-name=main_$SLURM_ARRAY_JOB_ID:no_exec a\n", "name-unknown", 3),
        (f"{REQUEST}export PYXIS_CONTAINER_NAME=main-$SLURM_JOB_ID\nsrun a\n", "name-unknown", 3),
        (f"srun --container-image=./a --container-name=mian_$SLURM_JOB_ID a\n{STEP} b\n", "name-unknown", 3),
        (f"enroot-lifecycle ensure ./a --label mian\n{STEP} b\n", "name-unknown", 3),
        (
            f"{REQUEST}srun {IMAGE} --container-name=main a\nsrun --container-name=main b\n",
            "name-hides-image",
            3,
        ),
        (f"N=dev_$USER\nsrun {IMAGE} --container-name=$N:no_exec a\n" * 2, "name-hides-image", 3),
        (f"#SBATCH {IMAGE}\n#SBATCH --container-name=dev\n", "name-hides-image", 3),
        (f"#SBATCH {IMAGE} --container-name=dev_%j\n", "directive-variable", 2),
        ("srun --container-name=pyxis_x a\n", "name-prefix", 2),
        ("#SBATCH --container-name=pyxis_x:no_exec\n", "name-prefix", 2),
        ("enroot create --name x a.sqsh\nsrun --container-name=x a\n", "name-prefix", 3),
        ("#SBATCH -a 0-9 --exclusive=user\nN=train\nsrun --container-name=$N a\n", "array-fixed-name", 4),
        (f"{NAMED}{JOINING}=/a:/a a &\n{JOINING}=/a:/a,/b:/b b\n", "shared-name", 4),
        (f"NAME=$(uuidgen)\n{JOINING}=/a a &\n{JOINING}=/b b\n", "shared-name", 4),
        (f"{JOINING}=/a -w $HEAD a &\n{JOINING}=/b -w $HEAD b\n", "shared-name", 3),
        (f"{NAMED}({JOINING}=/a a; b) >log &\n{JOINING}=/b b\n", "shared-name", 4),
        (f"{NAMED}{JOINING}=/a a |& tee log &\n{JOINING}=/b b\n", "shared-name", 4),
        (f"{NAMED}for d in $(ls); do\n{JOINING}=$d:/mnt a &\ndone\n", "shared-name", 4),
        (f"{NAMED}go() {{\n{JOINING}=$1:/mnt a &\n}}\ngo /a\ngo /b\n", "shared-name", 4),
        (f"function go {{\n{JOINING}=$1:/mnt a\n}}\n{NAMED}go /a & go /b &\n", "shared-name", 3),
        (f"{STEP} --no-container-remap-root a &\n{STEP} --container-remap-root b\n", "shared-name", 3),
        (f"{STEP} -N1 a &\n{STEP} -N1 b &\n", "shared-name", 3),
    ],
)
def test_a_fault(tmp_path, body, name, line):
    assert found(tmp_path, body) == [(name, line)]


@pytest.mark.parametrize(
    "body",
    [
        '#SBATCH --container-image="registry.example#team/img:1"\n',
        "#SBATCH --container-image=registry.example\\#team/img:1 # mine\n",
        '#SBATCH --comment="billing enroot:a=nvcr.io#nvidia/x:1 enroot:b=./x.sqsh"\n',
        "##SBATCH --container-image=model.sqsh\n# export ENROOT_DATA_PATH=/x\n",
        "srun --container-image=nvcr.io#nvidia/x true\nsrun --container-image=$DIR/x.sqsh true\n",
        "srun python train.py --container-image=x.sqsh\necho srun --container-image=x.sqsh\n",
        "cat <<'END'\nit's srun --container-image=x.sqsh\nEND\n",
        "export ENROOT_CACHE_PATH=/x\nenroot import docker://x\n",
        "#SBATCH --array=0-9\nsrun --container-name=x_$SLURM_JOB_ID a\nsrun --container-name=$NAME a\n",
        f"{STEP}:no_exec a &\n{STEP}:no_exec b &\n{STEP}:exec c\n",
        f"{STEP} a\n{STEP} b &\nwait\n{STEP} c\n",
        f'for node in $NODES; do {STEP} -w "$node" a & done\n',
        f"{REQUEST}#SBATCH --extra=enroot:db=./b.sqsh\n#SBATCH hetjob\n{REQUEST}",
        "srun --container-name=dev --container-image=./a.sqsh a\nsrun enroot remove -f pyxis_dev\n",
        "srun --container-name=dev_$VERSION --container-image=./a.sqsh a\n",
        f"sbatch <<X\n{REQUEST}X\necho '\n{REQUEST}'\n",
        "timeout 5 echo srun --container-image=model.sqsh\n",
        "name=$(enroot-lifecycle ensure ./x.sqsh --label l)\nenroot-lifecycle srun --image a#b -- true &\n",
        "x=$(case $1 in a) echo \"(\" ;; esac); echo $((1 << 2)) ${x#'a'} $# <(true)\n",
        "export ENROOT_CACHE_PATH=/x\nsrun sh -c 'enroot list'\n",
        "export ENROOT_CACHE_PATH=/x\nenroot-lifecycle pull x\n",
        "PYXIS_CONTAINER_IMAGE=m.sqsh\nsrun a\n",
        "# srun\xa0is for steps \\ \nsrun echo 'a\xa0b' ' '\n",
        "export PYXIS_CONTAINER_IMAGE=m.sqsh\nsrun --container-image=./m.sqsh a\n",
        "#SBATCH --container-mounts=/data:/mnt/$USER:ro\n#SBATCH --output=%j.out\n",
        "#SBATCH -a 0-9\n#SBATCH --exclusive\nsrun --container-name=train a\n",
        # The request may be on the command line, or the partition's.
        f"{STEP} a\n",
        f"{REQUEST}srun --container-name=dev a\nsrun --container-name=main_${{SLURM_JOBID}}:no_exec a\n",
        f"{REQUEST}srun --container-name=main_$SLURM_JOB_ID_HET_GROUP_1 a\n",
        f"#SBATCH --comment=enroot:db=./b\nsrun --container-name=$N --container-image=./a a\n{STEP} b\n",
        f"{REQUEST}srun --container-name=b_$SLURM_JOB_ID $OPTIONS b\n",
        f"{REQUEST}export PYXIS_CONTAINER_IMAGE=./b\nsrun --container-name=b_$SLURM_JOB_ID b\n",
        f"{REQUEST}srun enroot-lifecycle ensure ./b --label=b\nsrun --container-name=b_$SLURM_JOB_ID b\n",
        "enroot create -n pyxis_x a.sqsh\nsrun --container-name=x a\n",
        f"{NAMED}{JOINING}=/a,/b a &\n{JOINING}=/b b &\nsrun --container-name=$NAME ray status\n",
        f"{NAMED}{JOINING}=$(pwd):/w a &\n{JOINING}=$(pwd):/w b\n",
        f"{NAMED}if a; then {JOINING}=/a a & else {JOINING}=/b b & fi\n",
        f"{NAMED}case $1 in a) {JOINING}=/a a & ;; (b) {JOINING}=/b b & ;; esac\n",
        f"{NAMED}({JOINING}=/a a; {JOINING}=/b b) &\n",
        f"{NAMED}{JOINING}=/a a &\nkill $!\n{JOINING}=/b b\n",
        f"{NAMED}{JOINING}=/a -w $HEAD a &\n{JOINING}=/b -x $HEAD b\n",
        f"for n in $NODES; do {STEP} $(place $n) a & done\n",
        f"for i in 1 2; do {STEP} a & wait; done\n",
        f"for i in $(seq $COUNT); do {STEP} --nodes=$EACH a & done\n",
        f"#SBATCH -N 4\nfor i in 1 2 3 4; do {STEP} -N1 a & done\n",
        "i=0\nwhile a; do srun --container-name=w$i a & ((i++)); done\n",
        "i=0\nwhile a; do srun --container-name=w$((++i)) a & done\n",
        "while read -r n; do srun --container-name=$n a & done <names\n",
        "for i in a b; do srun --container-name=w$RANDOM a & done\n",
    ],
)
def test_no_fault(tmp_path, body):
    assert found(tmp_path, body) == []


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ('declare -a A=(\n  -l # why\n  --container-image m.sqsh\n)\nsrun $RESUME -l "${A[@]}" a', 4),
        ('A=(-l)\nA+=("--container-image=m.sqsh")\nsrun ${A[*]} a', 4),
        ('I=m.sqsh\nA=(--container-image "$I")\nB=("${A[@]}")\nI=./m.sqsh\nsrun ${B[@]+"${B[@]}"} a', 3),
        ('A=()\nif [ -n "$X" ]; then\nA+=(--container-image m.sqsh)\nfi\nsrun "${A[@]}" a', 4),
        ('A=(--container-image m.sqsh)\nif a; then A+=(-l); else A+=(-u); fi\nsrun "${A[@]}" a', 2),
        ('A="-l"\nA+=" --container-image=m.sqsh"\na && A="$A -u"\nsrun $A a', 5),
        ('RUN="srun --container-image m.sqsh"\n$RUN a', 3),
        ('A=(./a.sqsh m.sqsh)\nsrun --container-image="${A[1]}" a', 3),
        ("readonly I=m.sqsh\n. ./settings\nsrun --container-image=${I:?} a", 4),
        ('go() {\nlocal image=$1; shift\nsrun --container-image=$image "$@"\n}\ngo m.sqsh a', 4),
        ('go() { shift; srun "$@"; }\ngo x --container-image m.sqsh a', 3),
        ("I=m.sqsh\nf() { local I=./m.sqsh; }\nf; (I=./m.sqsh)\nI=./m a\nsrun --container-image=$I a", 6),
        ("for i in ./a.sqsh m.sqsh; do\nsrun --container-image=$i a\ndone", 3),
        ("last() { srun --container-image=m.sqsh a; }\ntrap last EXIT", 2),
    ],
)
def test_options_are_followed_through_variables(tmp_path, body, line):
    assert found(tmp_path, body) == [("image-not-a-path", line)]


@pytest.mark.parametrize(
    "change",
    [
        "I=$DIR/$I",
        "I=~/m.sqsh",
        "I=$(realpath $I)",
        "I=${IMAGE:-m.sqsh}",
        "[ -f $I ] && I=./$I",
        "if a; then I=./m.sqsh; fi",
        "f() { I=./m.sqsh; }; f",
        "read -r I <file",
        "printf -v I ./%s $I",
        "source ./settings",
        "a && eval $b",
        "unset I",
        "I[0]=./m.sqsh",
        "declare -n I=OTHER",
        "for I in *.sqsh; do :; done",
        "case $I in *.sqsh) exit ;; *)",
        "if [[ $I != *.sqsh ]]; then",
    ],
)
def test_a_value_that_may_have_changed_is_not_judged(tmp_path, change):
    script = "I=m.sqsh\n{}\nsrun --container-image=$I a\n"
    assert found(tmp_path, script.format(":")) == [("image-not-a-path", 4)]
    assert found(tmp_path, script.format(change)) == []


WORDS = st.lists(
    st.sampled_from(
        ["a", "-b", '"c d"', "'$A'", "$A/", "${A}", '"$A"', "x${B}y", '"${L[@]}"', "${L[*]}", 'p"${L[@]}"q']
    ),
    max_size=3,
)
LINES = st.one_of(
    st.builds(lambda start, words: start + "".join(words), st.sampled_from(["A=", "A+=", "B="]), WORDS),
    st.builds(lambda start, words: f"{start}({' '.join(words)})", st.sampled_from(["L=", "L+="]), WORDS),
)


@given(st.lists(LINES, max_size=4), WORDS)
def test_words_expand_as_in_bash(lines, words):
    script = "\n".join(["A='1 2' B= L=(3 '4 5')", *lines, f"printf '%s\\n' {' '.join(words)} end"])
    printed = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    ours = [word.text for word in flow.follow(shell.Parser(script).commands)[-1].words[2:]]
    assert ours == list(filter(None, printed.splitlines()))


TOKENS = """
    if then elif else fi case in esac for while do done function f { } ( ) () ;; ; & && |
    A= A=( A+=( $A ${A[@]} ${A[7]} $0 $1 "$@" local shift srun --container-name= : ((A++))
"""


@given(st.lists(st.sampled_from(TOKENS.split()), max_size=12))
def test_any_text_is_read_or_refused(tokens):
    with contextlib.suppress(BadInput):
        script = job_script.read(" ".join(tokens))
        assert all(problem in PROBLEMS for check in lint.CHECKS for problem, _, _ in check(script))


@pytest.mark.parametrize(
    "body",
    [
        "A=a\n" + "A=$A$A\n" * 100,
        "f() { f; f; f; f; f; f; f; f; }\nf\n",
        "for i in 1 2 3 4 5 6 7 8; do\n" * 30 + "done\n" * 30,
    ],
    ids=["value", "recursion", "loops"],
)
def test_a_script_that_grows_without_end_is_still_checked(tmp_path, body):
    assert [name for name, _ in found(tmp_path, f"{body}srun --container-name=pyxis_x a")] == ["name-prefix"]


def test_the_shipped_examples_are_clean():
    scripts = [p for p in (CHECKOUT / "deploy").rglob("*") if p.is_file() and b"\n#SBATCH" in p.read_bytes()]
    assert [finding for script in scripts for finding in check_file(str(script))] == []


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        (b"true\n", 0, ""),
        (b"srun --container-image=\x1b[2J.sqsh x\n", 1, "job.sh:1: critical: \\x1b[2J.sqsh"),
        (b"true\necho 'open\n", 2, "job.sh:2: a quote is never closed"),
        (b"echo " + b"$(" * 5000, 2, "nest more than"),
        (b"A=" + b"a" * 8000 + b"\necho" + b" $A" * 5000, 2, "job.sh: its variables expand to more"),
        (b"", 2, "job.sh: is empty"),
        (b"cat <<END\ntext\nEND \nsrun a\n", 2, "job.sh:3: blanks stand beside END"),
        (b"A=(a\nb\n", 2, "job.sh:1: a bracket is never closed"),
        (b"if a; then\n" * 5000, 2, "job.sh:41: blocks nest more than"),
        ("true\n".encode("utf-16"), 2, "UTF-16"),
    ],
    ids=range(10),
)
def test_exit_codes(tmp_path, text, status, said):
    (tmp_path / "job.sh").write_bytes(text)
    result = run("lint", tmp_path / "job.sh")
    assert result.returncode == status and said in result.stdout + result.stderr


def test_the_manual_lists_every_finding_as_the_program_has_it():
    assert findings_of("lint") == {name: severity for name, (severity, *_) in PROBLEMS.items()}
