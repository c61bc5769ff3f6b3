"""How a kind of finding is declared: its name, title, remedy and rules, all in one place."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from commbench.core.results import Result, Run
from commbench.diagnosis.evidence import Evidence
from commbench.jobs.record import Job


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

    @property
    def text(self) -> str:
        return f"{self.message} {self.remedy}"


Findings = Iterable[Finding]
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
    rules: list[Rule] = field(default_factory=list)
    # `profile` and `show` print what these find too.
    job_rules: list[Callable[[Job], Findings]] = field(default_factory=list)

    def in_cluster(self, rule: Rule) -> Rule:
        self.rules.append(rule)
        return rule

    def in_runs(self, rule: Callable[[Run], Findings]) -> Callable[[Run], Findings]:
        self.in_cluster(lambda seen: (one for run in seen.runs for one in rule(run)))
        return rule

    def in_jobs(self, rule: Callable[[Job], Findings]) -> Callable[[Job], Findings]:
        self.job_rules.append(rule)
        self.in_cluster(lambda seen: (one for job in seen.jobs for one in rule(job)))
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
