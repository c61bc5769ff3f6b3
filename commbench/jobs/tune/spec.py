"""How a bucket cap that was timed inside a user's job is stored."""

from collections.abc import Sequence
from dataclasses import dataclass

from commbench.core.case import Facts
from commbench.core.settings import stored
from commbench.text.numbers import format_bytes
from commbench.tuning.caps import BucketCase


@dataclass(frozen=True, kw_only=True)
class JobCapFacts(Facts):
    bucket_bytes: tuple[int, ...] | None = None
    # What limits a measured gain, or the trust in it.
    caveats: tuple[str, ...] | None = stored(since=8)

    @property
    def transfer_bytes(self) -> Sequence[int]:
        return self.bucket_bytes or ()


@dataclass(frozen=True, kw_only=True)
class JobCapCase(BucketCase):
    scope: str | None = stored("job", since=8, compared=True)
    # Whether it is the script's own setting.
    in_use: bool = stored(False, since=8)

    facts = JobCapFacts
    axis = (*BucketCase.axis, "in_use")
    picks_cases = is_in_job = True

    @property
    def is_baseline(self) -> bool:
        return self.in_use

    @property
    def changes_in_job(self) -> object:
        """What the ranks get: the arguments of DDP that differ from the script's."""
        if self.in_use:
            return {}
        if isinstance(cap_mb := self.bucket_cap_mb, tuple):
            return {"bucket_cap_mb": None, "bucket_cap_mb_list": cap_mb}
        return {"bucket_cap_mb": cap_mb}

    def least_transfer_s(self, world_size: int) -> float:
        """The job may compress its gradients."""
        return 0.0

    @property
    def short_name(self) -> str:
        return self.variant_name

    @property
    def title(self) -> str:
        on_link = f" on the {self.link_name}" if self.emulated else ""
        return f"The job's step{on_link}, {format_bytes(self.size_bytes)} of gradients"
