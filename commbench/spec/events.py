"""What ranks tell whoever started them: one JSON line an event."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from commbench.spec.models import ModelProfile
from commbench.spec.plan import Case
from commbench.spec.results import CaseResult, RankInfo


@dataclass(frozen=True)
class Joined:
    ranks: tuple[RankInfo, ...]
    kind: Literal["joined"] = "joined"


@dataclass(frozen=True)
class Started:
    group: int
    cases: tuple[Case, ...]
    kind: Literal["started"] = "started"


@dataclass(frozen=True)
class Progress:
    phase: str
    # The share of the whole run that is done.
    done: float
    kind: Literal["progress"] = "progress"


@dataclass(frozen=True)
class Finished:
    results: tuple[CaseResult, ...]
    kind: Literal["finished"] = "finished"


@dataclass(frozen=True)
class Inspected:
    model: ModelProfile
    kind: Literal["inspected"] = "inspected"


@dataclass(frozen=True)
class Crashed:
    message: str
    traceback: str
    at_s: float
    kind: Literal["crashed"] = "crashed"


Event = Joined | Started | Progress | Finished | Inspected | Crashed
EVENT: TypeAdapter[Event] = TypeAdapter(Annotated[Event, Field(discriminator="kind")])
