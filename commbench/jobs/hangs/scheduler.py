"""Jobs that Slurm ended, or in which it saw a task or a node die."""

import re

from commbench.jobs.hangs.cause import HangCause
from commbench.jobs.hangs.record import Snapshot

_HOST = r"(?P<host>[\w.-]{1,100})"
_CANCELLED = re.compile(r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED AT .*")
_LINES = {
    re.compile(rf"srun: error: {_HOST}: tasks? [0-9,-]+: Out Of Memory"): (
        "ran out of main memory",
        "Ask Slurm for more memory, or use fewer data loader workers.",
    ),
    re.compile(rf"srun: error: {_HOST}: tasks? [0-9,-]+: (?:Segmentation fault|Bus error).*"): (
        "crashed",
        "Read that task's output, and its host's kernel log.",
    ),
    re.compile(rf"srun: error: Node failure on {_HOST}"): (
        "was lost with its node",
        "Exclude that node, and read its kernel log.",
    ),
}


def slurms_line(line: str) -> re.Match[str] | None:
    patterns = (*_LINES, _CANCELLED) if "srun: " in line or "CANCELLED" in line else ()
    return next(filter(None, (one.search(line) for one in patterns)), None)


def ended_by_slurm(snapshot: Snapshot) -> HangCause | None:
    """It names no rank, because a task can be a launcher with several ranks."""
    if not (line := snapshot.ended_by):
        return None
    for pattern, (verb, remedy) in _LINES.items():
        if pattern.match(line.text):
            sentence = f"A task on {line.host} {verb}, before any rank failed: {line.quoted}."
            return HangCause("stuck-rank", (), (sentence,), remedy, hosts=(line.host,))
    # Dumps can show that the job had hung before.
    if snapshot.evidence == "dumps":
        return None
    sentences = f"Slurm ended the job: {line.quoted}.", "No rank had failed or timed out before."
    remedy = "If it had stopped making progress, commbench profile --keep-running shows where."
    return HangCause("cancelled", (), sentences, remedy)
