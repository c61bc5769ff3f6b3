"""How a kind of finding is declared: its name, title, remedy and rules, all in one place."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from commbench.core.results import Result, Run
from commbench.diagnosis import kinds
from commbench.diagnosis.evidence import Evidence
from commbench.jobs.record import Job
from commbench.jobs.simulation.model import Edit


@dataclass(frozen=True)
class Finding:
    """The keys of `diagnose --format json`."""

    kind: str
    hosts: tuple[str, ...]
    message: str
    # What to try.
    remedy: str
    # False for advice.
    fault: bool
    run_ids: tuple[str, ...]
    # Empty if no rank stands out.
    ranks: tuple[int, ...]
    # For a job: the predicted seconds per step that the remedy saves.
    saving_s: float | None = None

    @property
    def text(self) -> str:
        return f"{self.message} {self.remedy}"


@dataclass(frozen=True, eq=False)
class Change:
    """Something that would shorten a job's step."""

    evidence: str
    # The edit whose saving is simulated, or the saving itself. Neither if it cannot be predicted.
    edit: Edit | None = None
    saving_s: float | None = None
    # The indices of the steps to average over, if not the typical ones.
    steps: Sequence[int] | None = None
    ranks: tuple[int, ...] = ()
    # In place of its kind's. The code is a line to paste.
    remedy: str | None = None
    code: str | None = None
    # What the remedy costs on each rank.
    memory_bytes: int = 0
    changes_numerics: bool = False
    # Whether it is listed even if its saving is below the job's noise.
    is_always_listed: bool = False


Findings = Iterable[Finding]
Changes = Iterable[Change]
Rule = Callable[[Evidence], Findings]


@dataclass(frozen=True, eq=False)
class Kind:
    """Its rules are the functions that `in_runs`, `in_jobs` and `in_cluster` decorate."""

    name: str
    title: str
    # Orders the kinds, so that causes come before their symptoms.
    position: int
    remedy: str
    fault: bool = True
    # A fault that explains a result's failure replaces the mere report of it, and all advice.
    explains_failure: bool = False
    only_reports_failure: bool = False
    rules: list[Rule] = field(default_factory=list)
    job_rules: list[Callable[[Job], Changes]] = field(default_factory=list)

    def in_cluster(self, rule: Rule) -> Rule:
        self.rules.append(rule)
        return rule

    def in_runs(self, rule: Callable[[Run], Findings]) -> Callable[[Run], Findings]:
        self.in_cluster(lambda seen: (one for run in seen.runs for one in rule(run)))
        return rule

    def in_jobs(self, rule: Callable[[Job], Changes]) -> Callable[[Job], Changes]:
        """`causes.py` ranks the changes of all kinds by what they save."""
        self.job_rules.append(rule)
        return rule

    def finding(
        self,
        message: str,
        *results: Result,
        hosts: Iterable[str] | None = None,
        ranks: Iterable[int] = (),
        remedy: str | None = None,
        fault: bool | None = None,
    ) -> Finding:
        """By default, it is about all hosts of the first result."""
        return Finding(
            self.name,
            tuple(dict.fromkeys(results[0].hosts if hosts is None else hosts)),
            message,
            remedy or self.remedy,
            self.fault if fault is None else fault,
            tuple(dict.fromkeys(one.run_id for one in results)),
            tuple(ranks),
        )


@cache
def all_kinds() -> dict[str, Kind]:
    modules = (
        import_module(f"{kinds.__name__}.{one.name}") for one in iter_modules(kinds.__path__)
    )
    declared = (one for module in modules for one in vars(module).values() if isinstance(one, Kind))
    return {one.name: one for one in sorted(declared, key=lambda kind: kind.position)}
