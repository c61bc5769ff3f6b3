"""How settings of FSDP2 that were timed inside a user's job are stored."""

from collections.abc import Hashable
from dataclasses import dataclass

from commbench.core.case import Facts
from commbench.core.settings import stored
from commbench.core.units import link_bit_s
from commbench.jobs.tune.spec import JobCapCase


@dataclass(frozen=True, kw_only=True)
class JobFsdpCase(JobCapCase):
    scope: str | None = stored("fsdp-job", since=9, compared=True)
    #: With the scope `fsdp-job`: how the timed settings differ from the script's.
    changes: tuple[str, ...] | None = stored((), since=9, compared=True)
    #: The memory per rank that a setting or a remedy needs.
    extra_memory_bytes: int | None = stored(0, since=9)

    axis = ("changes", "extra_memory_bytes", "in_use")
    axis_title = axis_label = "setting"

    @property
    def changes_in_job(self) -> object:
        return self.changes

    @property
    def bucket_cap_mb(self) -> None:
        return None

    def transfer_key(self, facts: Facts) -> Hashable:
        return self

    def check_stored(self, ranks: int, is_ok: bool) -> None:
        link_bit_s(self.link)

    @property
    def variant(self) -> str:
        return " and ".join(self.changes or ()) or "the script's"

    @property
    def variant_name(self) -> str:
        return self.variant

    @property
    def title(self) -> str:
        return f"The job's step{f' on the {self.link_name}' if self.emulated else ''}, with FSDP"
