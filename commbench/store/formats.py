"""The result format's version, its migrations, and the checks on a stored run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from commbench.core.case import Case, case_types
from commbench.core.errors import Failure, FailureKind
from commbench.core.plan import Sampling
from commbench.core.results import CaseResult, RankInfo, Result, Run
from commbench.core.settings import settings_of, validator
from commbench.core.world import World

_CASES = case_types().values()
_RECORDS = (Run, World, Sampling, RankInfo, CaseResult, *_CASES, *(case.facts for case in _CASES))
# The format that added each column. A file that is older reads as having the field's default.
ADDED_IN = {name: one.since for record in _RECORDS for name, one in settings_of(record).items()}
FORMAT_VERSION = max(ADDED_IN.values())
RUN = TypeAdapter(Run)


def migrated(run: Run, version: int) -> Run:
    if version < 2:
        run = replace(run, results=tuple(map(_with_wire_bytes, run.results)))
    if version < 6:
        run = _with_failures(run)
    if version < 9 and run.is_imported:
        # Every log was dated by its file.
        run = replace(run, undated=True)
    return run


def _with_wire_bytes(result: CaseResult) -> CaseResult:
    """Format 1 had no compression."""
    sent: dict[str, Any] = {"wire_bytes": sum(result.facts.transfer_bytes)}
    return replace(result, facts=replace(result.facts, **sent)) if sent["wire_bytes"] else result


def _with_failures(run: Run) -> Run:
    hosts = [rank.host for rank in run.ranks]
    kinds: dict[str, FailureKind] = {"wrong": "wrong-result", "failed": "other"}

    def failure(status: str, reason: str | None) -> Failure | None:
        return Failure.from_text(kinds[status], reason or "", hosts) if status in kinds else None

    results = tuple(
        replace(one, failure=failure(one.status, one.reason)) if one.status in kinds else one
        for one in run.results
    )
    return replace(run, results=results, outcome_failure=failure(run.outcome, run.outcome_reason))


class UnreadableError(Exception):
    """A file is not a result that this release can read. The message says why."""


class ForeignError(UnreadableError):
    def __init__(self) -> None:
        super().__init__("not a commbench result")


class NewerError(UnreadableError):
    """A later release wrote the file."""


def checked_version(version: object) -> int:
    if not isinstance(version, int) or version < 1:
        raise UnreadableError("not a commbench result")
    if version > FORMAT_VERSION:
        raise NewerError(
            f"result format {version} is newer than this release's ({FORMAT_VERSION}); "
            "upgrade commbench"
        )
    return version


@contextmanager
def checking() -> Iterator[None]:
    """Reports the checks that fail as damage."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        raise UnreadableError(f"damaged ({('case', *first['loc'])[-1]}: {first['msg']})") from None
    except ValueError as error:
        raise UnreadableError(f"damaged ({error})") from None


def validated_case(fields: dict[str, Any]) -> Case:
    with checking():
        case: Case = validator(Case)(fields)
    return case


def validated_run(fields: dict[str, Any], version: int) -> Run:
    with checking():
        run = migrated(RUN.validate_python(fields), version)
        check_result(run, run.world.world_size)
        for result in run.results:
            _check_case(result, len(run.ranks))
            case = result.case
            # A log says how large its groups were, but has one time for all.
            size = case.group_size if run.is_imported and (case.group_size or 0) > 0 else None
            if case.group_size != (len(run.groups_of(case)[0]) if case.is_grouped else size):
                raise ValueError("the groups do not match the ranks")
    return run


def check_result(result: Result, rank_count: int) -> None:
    numbers, size = [rank.rank for rank in result.ranks], result.world.world_size
    is_counted = len(numbers) == rank_count > 0 and numbers == sorted(set(numbers))
    if not (is_counted and 0 <= numbers[0] <= numbers[-1] < size):
        raise ValueError("ranks are missing")
    if result.started_at.tzinfo is None:
        raise ValueError("the start time has no time zone")
    if result.expect_bit_s is not None and result.expect_bit_s <= 0:
        raise ValueError("the expected rate is not positive")


def _check_case(result: CaseResult, ranks: int) -> None:
    case = result.case
    case.check_stored(ranks, result.status == "ok")
    for time_s in (result.facts.predicted_s, result.facts.reported_s):
        if time_s is not None and not 0 < time_s < math.inf:
            raise ValueError("a predicted or reported time is not positive")
    needed = case.required_samples(bool(result.facts.reported_s and not result.samples))
    if not (result.has_times and needed):
        return
    if not needed <= result.samples.keys():
        raise ValueError("samples are missing")
    rounds, facts = result.samples["time_s"].shape[1], result.facts
    if facts.pass_rounds and (sum(facts.pass_rounds) != rounds or min(facts.pass_rounds) < 1):
        raise ValueError("the passes do not match the samples")
    if facts.busy_shares and len(facts.busy_shares) != ranks:
        raise ValueError("the busy shares do not match the ranks")
    for name, samples in result.samples.items():
        if len(samples) != ranks or (name not in case.extra_samples and samples.shape[1] != rounds):
            raise ValueError(f"samples of {name} are missing")
        if name in needed and not samples.max(axis=0).all():
            raise ValueError(f"a sample of {name} is zero")
