"""Turns an exception into a message. An error in the user's code keeps their traceback."""

import re
import sysconfig
import traceback
from pathlib import Path

from commbench.core.errors import UsageError
from commbench.launch.events import CrashCause, Crashed
from commbench.text.wording import encodable
from commbench.worker import nccl_log

_OURS = str(Path(__file__).parents[1]) + "/"
_LIBRARIES = tuple(sysconfig.get_path(name) + "/" for name in ("stdlib", "purelib", "platlib"))
# The allocators and the libraries raise plain RuntimeErrors.
_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|bad_alloc")
_LOST_PEER = re.compile(
    "Connection (closed|reset|refused)|Broken pipe|remote process exited|Failed to recv", re.I
)
# What DDP's long errors mean in terms of our flags.
_ADVICE = {
    "Expected to have finished reduction": (
        "a step left some parameters unused. Add --find-unused, and leave --static-graph off."
    ),
    "Expected to mark a variable ready only once": (
        "DDP saw a gradient twice, as under reentrant checkpointing. Use use_reentrant=False, "
        "or --static-graph."
    ),
}


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def explain(error: BaseException, only_model_ran: bool) -> Crashed:
    if isinstance(error, UsageError):
        return Crashed(encodable(str(error)), "")
    report = traceback.TracebackException.from_exception(error)
    files = [frame.filename for frame in report.stack]
    after_ours = max((i + 1 for i, file in enumerate(files) if file.startswith(_OURS)), default=0)
    theirs = [
        index
        for index, file in enumerate(files)
        if index >= after_ours and not file.startswith((*_LIBRARIES, "<frozen"))
    ]
    if theirs:
        del report.stack[: theirs[0]]
    elif only_model_ran:
        report.stack[:] = [f for f in report.stack[after_ours:] if "importlib" not in f.filename]
    name = type(error).__name__
    # The message is stored as the reason why its cases failed, so it must be self-contained.
    line = f"it raised the {name} above." if only_model_ran else f"{name}: {error}"
    advice = (text for symptom, text in _ADVICE.items() if symptom in str(error))
    cause: CrashCause = "exit" if isinstance(error, SystemExit) else "exception"
    if is_out_of_memory(error):
        line = f"out of memory. Use smaller --sizes or a smaller --batch. {name}: {error}"
        cause = "out-of-memory"
    if _LOST_PEER.search(str(error)):
        cause = "lost-peer"
    details = "".join(report.format())
    if "NCCL" in str(error):
        details += nccl_log.shown_lines()
        if warning := nccl_log.first_warning():
            line = f"{name}: {warning}"
    return Crashed(encodable(next(advice, line)), encodable(details), cause)
