"""What any stored run must satisfy before figures are derived from it."""

from __future__ import annotations

from typing import Any

from pydantic import TypeAdapter, ValidationError

from commbench.spec.collectives import COLLECTIVES
from commbench.spec.plan import DDP_STEP
from commbench.spec.results import CaseResult, Run
from commbench.spec.units import link_bit_s

FORMAT_VERSION = 1
RUN = TypeAdapter(Run)


class UnreadableError(Exception):
    """A file is no result that this release can read. The message says why."""


def check_version(version: object) -> None:
    if not isinstance(version, int) or version < 1:
        raise UnreadableError("not a commbench result")
    if version > FORMAT_VERSION:
        raise UnreadableError(
            f"result format {version} is newer than this release's ({FORMAT_VERSION}); "
            "upgrade commbench"
        )


def validated_run(fields: dict[str, Any]) -> Run:
    try:
        run = RUN.validate_python(fields)
        if [rank.rank for rank in run.ranks] != list(range(run.world.world_size)) or not run.ranks:
            raise ValueError("ranks are missing")
        if run.started_at.tzinfo is None:
            raise ValueError("the start time has no time zone")
        for result in run.results:
            _check_result(result, run.world.world_size)
    except ValidationError as error:
        first = error.errors()[0]
        raise UnreadableError(f"damaged ({first['loc'][-1]}: {first['msg']})") from None
    except ValueError as error:
        raise UnreadableError(f"damaged ({error})") from None
    return run


def _check_result(result: CaseResult, ranks: int) -> None:
    case = result.case
    if case.benchmark not in (*COLLECTIVES, DDP_STEP):
        raise UnreadableError(f"unknown benchmark {case.benchmark!r}; upgrade commbench")
    link_bit_s(case.link)
    if case.size_bytes <= 0 or case.nominal_chunk_bytes < (0 if case.is_step else 1):
        raise ValueError("a size is not positive")
    if result.status != "ok":
        return
    needed = {"time_s", "compute_s", "comm_s"} if case.measures_overlap else {"time_s"}
    if not needed <= result.samples.keys():
        raise ValueError("samples are missing")
    rounds = result.samples["time_s"].shape[1]
    for name, samples in result.samples.items():
        if len(samples) != ranks or (name != "broadcast_s" and samples.shape[1] != rounds):
            raise ValueError(f"samples of {name} are missing")
        if name in needed and not samples.max(axis=0).all():
            raise ValueError(f"a sample of {name} is zero")
