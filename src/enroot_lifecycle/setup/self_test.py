"""Runs the hooks once, for a made-up job. They exit 0 whatever happens, so their record is the evidence."""

import os
import time
from pathlib import Path

from enroot_lifecycle.config.settings import Settings
from enroot_lifecycle.errors import Failure, explain
from enroot_lifecycle.linux import programs
from enroot_lifecycle.linux.account import Account
from enroot_lifecycle.linux.clock import Deadline
from enroot_lifecycle.policy.facts import Record
from enroot_lifecycle.provision import directories
from enroot_lifecycle.state import events, records
from enroot_lifecycle.state.node import open_state

# Slurm's job ids end far below this.
JOB = 4294967293
SECONDS = 120
ROOT = Account(uid=0, gid=0, name="root")


def run_hooks(hooks: dict[str, Path], settings: Settings, outcome: str) -> None:
    """`outcome` tells the admin what a failure leaves."""
    state, began = open_state(settings.paths), time.time()
    # The prolog notes the node's name in Slurm for the sweeper, and we know no better one.
    known = state.note("node")
    environment = {
        "SLURM_JOB_ID": str(JOB),
        "SLURM_JOB_UID": "0",
        "SLURM_JOB_GID": "0",
        "SLURM_JOB_USER": "root",
        "SLURMD_NODENAME": str(known.get("name", "")) if known.get("host") == os.uname().nodename else "",
    }

    def its_records() -> list[Record]:
        return [record for record in records.read(state, 0) if record.run.job == JOB]

    def forget() -> None:
        for record in its_records():
            records.drop(state, record)

    def what_was_logged() -> list[Failure]:
        return [
            Failure(f"{event['name']}: {event['reason']}", event.get("hint", ""))
            for event in events.read(state, 0)
            if event["job"] == JOB and event["time"] >= began
        ]

    forget()
    try:
        for hook, lack in (("prolog", "it wrote no record"), ("epilog", "it did not end the record")):
            faults = []
            try:
                programs.run([str(hooks[hook])], Deadline(SECONDS), environment=environment)
            except (OSError, Failure) as error:
                faults.append(explain(error))
            # The script itself leaves an empty record if Python fails.
            if any(record.live and record.gid == 0 for record in its_records()) != (hook == "prolog"):
                faults.append(Failure(lack))
            for template in directories.wanted(settings.paths).values():
                if not os.path.isdir(path := ROOT.expand(template)):
                    faults.append(Failure(f"it did not make {path}"))
            if faults:
                # The log has the cause, if the hook got far enough to say.
                fault = (what_was_logged() or faults)[0]
                raise Failure(
                    f"the {hook} does not work on this node, {outcome}: {fault.message}",
                    fault.hint or f"syslog may say more, under job {JOB}",
                )
    finally:
        forget()
