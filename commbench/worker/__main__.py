"""A rank of a local run: reads its job from standard input and reports through a pipe."""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from commbench.spec.job import JOB
from commbench.spec.plan import Inspection
from commbench.worker.crashes import explain
from commbench.worker.placement import place_rank


def main() -> NoReturn:
    job = JOB.validate_json(sys.stdin.buffer.readline())
    # Threads inherit the placement, so it comes before any import that starts one.
    place_rank(job.rank, job.task.world)
    threading.Thread(target=_end_with_parent, args=(job.meeting_folder,), daemon=True).start()

    from commbench.spec.events import EVENT, Crashed, Event

    pipe = os.fdopen(job.events_fd, "wb")

    def emit(event: Event) -> None:
        pipe.write(EVENT.dump_json(event) + b"\n")
        pipe.flush()

    code = 0
    try:
        from commbench.worker.inspection import inspect_model
        from commbench.worker.peers import join_local
        from commbench.worker.runner import run_plan

        if isinstance(job.task, Inspection):
            inspect_model(job.task, join_local(job), emit)
        else:
            run_plan(job.task, join_local(job), emit)
    # A user's module may call sys.exit, as argparse does.
    except (Exception, SystemExit) as error:
        code = 3
        failed_at_s = time.monotonic()
        emit(Crashed(*explain(error, isinstance(job.task, Inspection)), failed_at_s))
    finally:
        sys.stdout.flush()
    # Tearing down a process group can wait for ever on a peer that is gone.
    os._exit(code)


def _end_with_parent(meeting_folder: Path) -> NoReturn:
    """Standard input closes when the parent ends, however it ends."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    shutil.rmtree(meeting_folder, ignore_errors=True)
    os._exit(3)


if __name__ == "__main__":
    main()
