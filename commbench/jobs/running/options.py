"""The flags of the commands that run a user's job."""

import re
from dataclasses import replace

from commbench.core.errors import UsageError
from commbench.core.plan import RUN_OPTIONS
from commbench.core.settings import BOOLEAN, SAMPLING, WHERE, Setting, Values, integer
from commbench.core.units import NATIVE, parse_links
from commbench.tuning.caps import TUNE_CAPS


def _one_link(flag: str, given: str) -> str:
    link, *more = parse_links(flag, given)
    if more:
        raise UsageError(f"{flag}: a job runs on one link, not on a list.")
    return link


def _pattern(flag: str, given: str) -> re.Pattern[str] | None:
    try:
        return re.compile(given) if given else None
    except re.error as error:
        raise UsageError(f"{flag}: {given!r} is not a regular expression ({error}).") from None


COMM_KERNELS = Setting(
    Values("REGEX", _pattern),
    "Also count the GPU kernels whose names contain this as communication.",
    panel="Traces",
)
# The section of --help with the commands for a job.
PANEL = "Your own job"
JOB_OPTIONS = {
    "skip": Setting(integer(most=10**6), "Steps of the job to skip first.", 5, SAMPLING),
    "steps": Setting(integer(most=1000), "Steps of the job to trace.", 5, SAMPLING),
}
_SHARED = JOB_OPTIONS | {
    "link": Setting(
        Values("LINK", _one_link),
        "native, or an emulated rate such as 2.5gbit for a job on Gloo.",
        NATIVE,
        WHERE,
    ),
    "pin": Setting(
        BOOLEAN,
        "Pin each rank to its own cores, and use SCHED_BATCH. Default: as the job has it.",
        panel=WHERE,
    ),
    "timeout": replace(
        RUN_OPTIONS["timeout"],
        help="Fail after this long without an optimizer step.",
        default=600.0,
    ),
    "label": RUN_OPTIONS["label"],
}
PROFILE_OPTIONS = _SHARED | {
    "keep_running": Setting(
        BOOLEAN,
        "Let the job run to its end, and wait for it. Signals are passed on to it.",
        False,
        SAMPLING,
    ),
    "launches": Setting(
        integer(most=100),
        "Start the job this many times, so that compare knows how much its runs differ.",
        panel=SAMPLING,
    ),
    "comm_kernels": COMM_KERNELS,
}
TUNE_OPTIONS = _SHARED | TUNE_CAPS | {name: RUN_OPTIONS[name] for name in ("iters", "time")}
