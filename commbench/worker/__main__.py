"""A rank of a local run: reads its job from standard input and reports through a pipe."""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

from commbench.spec.job import JOB
from commbench.worker.placement import place_rank


def main() -> NoReturn:
    job = JOB.validate_json(sys.stdin.buffer.readline())
    # Threads inherit the placement, so it comes before any import that starts one.
    place_rank(job.rank, job.plan.world)
    threading.Thread(target=_end_with_parent, args=(job.meeting_folder,), daemon=True).start()

    from commbench.spec.events import EVENT, Crashed, Event

    pipe = os.fdopen(job.events_fd, "wb")

    def emit(event: Event) -> None:
        pipe.write(EVENT.dump_json(event) + b"\n")
        pipe.flush()

    code = 0
    try:
        from commbench.worker.peers import join_local
        from commbench.worker.runner import run_plan

        run_plan(job.plan, join_local(job), emit)
    except Exception as error:
        code = 3
        emit(Crashed(f"{type(error).__name__}: {error}", traceback.format_exc(), time.monotonic()))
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
