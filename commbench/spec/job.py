"""What a local launch hands each rank on its standard input."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from commbench.spec.plan import Inspection, Plan


@dataclass(frozen=True)
class Job:
    task: Plan | Inspection
    rank: int
    # The ranks meet through a file in this folder, so no port has to be agreed on.
    meeting_folder: Path
    events_fd: int


JOB = TypeAdapter(Job)
