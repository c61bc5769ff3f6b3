"""Why a job hung or failed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from commbench.jobs.hangs.record import RankState

_FOLLOWS_FROM_ANOTHER = re.compile(
    r"Connection (?:closed|reset)|Broken pipe|closed by (?:remote )?peer|remote process exited"
    r"|communicator was aborted|Dist(?:Store|Network)Error|operation timeout|Timed out (?:waiting"
    r"|after)"
    r"|Application timeout caused pair|monitoredBarrier|[Ss]ocket [Tt]imeout|wait timeout after"
    r"|retrieving ncclUniqueId|SignalException"
)
_NOT_FROM_ANOTHER = re.compile("(?i)address already in use")
CauseKind = Literal["stuck-rank", "collective-mismatch", "hang", "cancelled"]


@dataclass(frozen=True)
class HangCause:
    kind: CauseKind
    # Those at fault, never those that only waited.
    ranks: tuple[int, ...]
    sentences: tuple[str, ...]
    remedy: str
    # Set if only the host is known, and not the rank.
    hosts: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return " ".join(self.sentences)


def cause_of(
    kind: CauseKind,
    ranks: Iterable[int],
    *sentences: str,
    remedy: str,
) -> HangCause:
    return HangCause(kind, tuple(sorted(ranks)), tuple(filter(None, sentences)), remedy)


def is_consequence(error: str | None) -> bool:
    """Whether a rank gets this error when another rank stops or ends."""
    text = error or ""
    is_of_backend = re.search(r"(?i)gloo|nccl|c10d|torch\.distributed|monitoredBarrier|store", text)
    return bool(
        is_of_backend and _FOLLOWS_FROM_ANOTHER.search(text) and not _NOT_FROM_ANOTHER.search(text)
    )


def only_waited(state: RankState) -> bool:
    return bool(state.pending) or (state.status == "crashed" and is_consequence(state.error))
