"""The one way to reach a job's nodes: a step that runs a command once on each, and gathers their replies."""

import math
import os
import queue
import re
import signal
import subprocess
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from enroot_lifecycle.errors import Failure
from enroot_lifecycle.job import reply
from enroot_lifecycle.job.reply import Reply
from enroot_lifecycle.linux import syscalls
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.text import shorten

# By its interpreter, which needs no PATH. With -I, no file in the job's directory can stand in for a module.
SELF = (sys.executable, "-I", "-m", "enroot_lifecycle")
STOP_SECONDS = 15
# Slurm kills what is left of a task when its shell ends. With the trap, the command has time to clean up.
ON_A_NODE = f"""[ "$SLURM_LOCALID" = 0 ] || exit 0; trap exit TERM
{reply.SENT_VARIABLE}={reply.SRUN} "$@"; status=$?
{reply.PRINTF} "$SLURMD_NODENAME" "{{\\"status\\": $status}}"; exit $status"""
OPTIONS = ["--mpi=none", "--export=ALL", "--input=all", "--output=all", "--error=all"]
# One task on each node, which goes on whatever becomes of the others.
INDEPENDENT = ["--ntasks-per-node=1", "--no-kill", "--kill-on-bad-exit=0", "--wait=0", "--chdir=/"]
# These would start the step inside a container, or label its lines.
MISLEADING = re.compile(r"PYXIS_CONTAINER|.*SPANK_OPTION_pyxis_|SLURM_LABELIO$")


def on_nodes(nodes: Collection[str], name: str) -> list[str]:
    """Options that srun and sbatch share."""
    count = len(nodes)
    return [f"--job-name={name}", f"--nodelist={','.join(nodes)}", f"--nodes={count}", f"--ntasks={count}"]


def small_job(minutes: int) -> list[str]:
    # With no --mem, some sites give a job all of the node's memory, and so make it wait for an empty one.
    return [f"--time={minutes}", "--cpus-per-task=1", "--mem=256M"]


class Step:
    """Use it in a `with` block. At its end the tasks' input closes, and after `grace` they are killed."""

    def __init__(
        self,
        options: Sequence[str],
        command: Sequence[str],
        environment: Mapping[str, str],
        grace: float = 0,
        show_output: bool = False,
        show_errors: bool = True,
    ) -> None:
        parent, self.grace, self._show_errors = os.getpid(), grace, show_errors
        self._last_lines: deque[str] = deque(maxlen=3)
        self._messages: queue.SimpleQueue[tuple[str, bytes] | None] = queue.SimpleQueue()
        self.has_ended = False
        try:
            self.srun = subprocess.Popen(
                ["srun", "--overlap", *options, *OPTIONS, "sh", "-c", ON_A_NODE, "sh", *command],
                env={name: value for name, value in environment.items() if not MISLEADING.match(name)},
                stdin=subprocess.PIPE,
                stdout=None if show_output else subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                # Ctrl-C is for us alone, so that the steps end in order.
                start_new_session=True,
                preexec_fn=lambda: syscalls.die_with_parent(parent, signal.SIGTERM),
            )
        except FileNotFoundError:
            raise Failure("srun is not on the PATH", "add Slurm's bin directory to it") from None
        assert self.srun.stdin
        self._input = self.srun.stdin
        # The nodes' progress must show while the caller waits for something else.
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self) -> "Step":
        return self

    def __exit__(self, *_: object) -> None:
        self._input.close()
        for seconds, stop in ((self.grace, self.srun.terminate), (STOP_SECONDS, self.srun.kill)):
            self._reader.join(seconds)
            if self._reader.is_alive():
                stop()
        self.srun.wait()

    def _read(self) -> None:
        assert self.srun.stderr
        with self.srun.stderr as lines:
            for message in reply.messages_in(lines, self._on_text):
                self._messages.put(message)
        self._messages.put(None)

    def _on_text(self, line: bytes) -> None:
        if line.strip():
            self._last_lines.append(os.fsdecode(line.strip()))
        if self._show_errors:
            with suppress(OSError):
                os.write(2, line)

    @property
    def last_words(self) -> str:
        """For a failure that no node replied with, such as srun's own."""
        return shorten("; ".join(dict.fromkeys(self._last_lines.copy())), 1000) or "srun gave no reason"

    def resume(self) -> None:
        """Send a line to every task's input."""
        with suppress(BrokenPipeError):
            os.write(self._input.fileno(), b"\n")

    def replies(
        self, count: float = math.inf, seconds: float = math.inf, on_tick: Callable[[int], None] | None = None
    ) -> dict[str, Reply]:
        """What comes until `count` nodes have replied, or the step or the time ends."""
        found: dict[str, Reply] = defaultdict(Reply)
        deadline, tick = Deadline(seconds), Deadline(1)
        while len(found) < count and deadline.left() and not self.has_ended:
            if not tick.left():
                tick = Deadline(1)
                if on_tick:
                    on_tick(len(found))
            with suppress(queue.Empty):
                if message := self._messages.get(timeout=tick.left()):
                    found[message[0]].add(message[1])
                self.has_ended = not message
        return dict(found)


@dataclass(frozen=True)
class Outcome:
    status: int  # the worst of srun's
    replies: list[tuple[str, Reply]]  # two components may share a node
    last_words: str

    def failure(self, what: str) -> Failure:
        failures = {each.failure.message: each.failure for _, each in self.replies if each.failure}
        hints = [failure.hint for failure in failures.values() if failure.hint]
        return Failure(
            f"{what}: {shorten('; '.join(failures), 1000) or self.last_words}",
            hints[-1] if hints else "the steps' standard error has all that they said",
        )


def run(commands: Iterable[tuple[Sequence[str], Sequence[str]]], show_output: bool = False) -> Outcome:
    """Steps of this job, side by side and to their end. Each is srun's options, and a command."""
    with ExitStack() as stack:
        steps = [stack.enter_context(Step(*each, os.environ, show_output=show_output)) for each in commands]
        replies = [each for step in steps for each in step.replies().items()]
        worst = max(steps, key=lambda step: abs(step.srun.wait()))
        return Outcome(abs(worst.srun.returncode), replies, worst.last_words)
