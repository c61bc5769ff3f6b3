"""One thing to measure. Each benchmark subclasses `Case` with its own settings and behavior."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import MISSING, dataclass, replace
from functools import cache
from typing import Any, ClassVar, Self

from commbench.core.collective import Collective
from commbench.core.discovery import declared_benchmarks
from commbench.core.models import ModelProfile
from commbench.core.settings import LIST, WHERE, Setting, Values, settings_of, stored, validator
from commbench.core.units import NATIVE, link_bit_s, parse_links
from commbench.core.world import World
from commbench.text.numbers import format_bytes
from commbench.text.wording import joined

# A size in bytes, uneven sizes, "none" or "default".
Chunk = int | tuple[int, ...] | str
# The prefix of the samples of a phase of the step with communication off.
NO_COMM = "silent_"


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What is known of a case besides its samples."""

    steal_share: float | None = None
    compute_flop: float | None = None
    predicted_s: float | None = stored(since=2)
    # The error in the offset between two hosts' clocks, which affects the samples of LATE.
    clock_error_s: float | None = stored(since=3)
    # A log has no samples, only the time that it printed and whether its tool checked the result.
    reported_s: float | None = stored(since=5)
    checked: bool | None = stored(since=5)
    # On a test's last row: its average bus bandwidth, if the log marks that as too low.
    failed_average_gb_s: float | None = stored(since=8)
    # For each rank, the fraction of the time in which other processes kept it from a core.
    busy_shares: tuple[float, ...] | None = stored(since=7)
    # The number of rounds in each pass.
    pass_rounds: tuple[int, ...] | None = stored(since=7)
    # The rounds that timed the transfers alone. Later ones repeat the median sample.
    comm_samples: int | None = stored(since=7)
    # On a GPU, whether float32 matrix products may use TF32.
    tf32: bool | None = stored(since=8)

    @property
    def transfer_bytes(self) -> Sequence[int]:
        """The size of each transfer in the case's timelines."""
        return ()


@dataclass(frozen=True, kw_only=True)
class Case:
    #: The command's name.
    benchmark: str = stored(MISSING, compared=True)
    #: The kind of row, if it is of a user's job. Each kind has its own type of case.
    scope: str | None = stored(since=8, compared=True)
    #: `native`, or an emulated rate such as `2.5gbit`.
    link: str = Setting(
        Values("LINKS", parse_links, LIST),
        "native, an emulated rate such as 2.5gbit, or a list. Default: native; "
        "native,2.5gbit when measuring overlap on CPUs under Linux.",
        panel=WHERE,
        across_benchmarks=True,
    ).field(NATIVE)
    #: The real size of the message or of all gradients, and the size that was asked for.
    size_bytes: int = 0
    requested_bytes: int | None = None
    #: The data type. A step has that of its gradients, as in `bfloat16+float32`.
    dtype: str | None = stored(compared=True, across_benchmarks=True, varies_with=("size_bytes",))
    #: `none`, `default`, `fixed` or `uneven`; the size for `fixed`; the caps for `uneven`.
    chunking: str = "none"
    chunk_bytes: int | None = None
    uneven_bytes: tuple[int, ...] | None = stored(since=2)
    #: How many operations one sample times.
    ops_per_sample: int = 1
    #: With `--groups`, each process group has a row. These are its size and its number.
    group_size: int | None = stored(since=3)
    group_index: int | None = stored(since=3)
    #: Whether this is a log's in-place result.
    in_place: bool | None = stored(
        since=5,
        compared=True,
        across_benchmarks=True,
        label=lambda on: "in place" if on else "out of place",
    )

    facts: ClassVar[type[Facts]] = Facts
    # The swept axis: the fields that differ within a sweep, and its name in tables and in plots.
    axis: ClassVar[tuple[str, ...]] = ("chunking", "chunk_bytes", "uneven_bytes")
    axis_title: ClassVar[str] = "chunk"
    axis_label: ClassVar[str] = "chunk size"
    # Whether the benchmark adds cases of its own while it runs.
    picks_cases: ClassVar[bool] = False
    # Whether it is timed inside a user's job, and not by commbench's own ranks.
    is_in_job: ClassVar[bool] = False
    # Whether it can go on if some ranks cannot reach each other.
    survives_broken_links: ClassVar[bool] = False
    # Samples that are not taken once per round.
    extra_samples: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        """Makes pydantic read a `Case` as its benchmark's subclass."""
        from pydantic_core import core_schema

        dump = core_schema.plain_serializer_function_ser_schema(vars)
        read = core_schema.no_info_plain_validator_function(_read_case, serialization=dump)
        return read if cls is Case else handler(source)

    @property
    def settings(self) -> dict[str, Any]:
        """A value for every setting of every benchmark."""
        return absent_settings() | vars(self)

    @property
    def emulated(self) -> bool:
        return self.link != NATIVE

    @property
    def chunk(self) -> Chunk:
        return self.uneven_bytes or self.chunking if self.chunk_bytes is None else self.chunk_bytes

    @property
    def nominal_chunk_bytes(self) -> int:
        """Its position on an axis of chunk sizes."""
        return self.size_bytes if self.chunk_bytes is None else self.chunk_bytes

    def chunked(self, chunk: Chunk) -> Self:
        return replace(self, **chunk_settings(chunk))

    def sweep_key(self) -> Self:
        """What the cases of one sweep have in common."""
        return replace(self, **{name: getattr(type(self), name) for name in self.axis})

    def as_planned(self) -> Self:
        """Cases that a benchmark picks itself may differ from run to run."""
        return self.sweep_key() if self.picks_cases else self

    def unsized(self) -> Self:
        """What the cases of a sweep over message sizes have in common."""
        return replace(self, size_bytes=0, requested_bytes=None, ops_per_sample=1)

    def of_all_groups(self) -> Self:
        return replace(self, group_index=None)

    @property
    def is_baseline(self) -> bool:
        """Whether it is what a user gets without tuning."""
        return False

    @property
    def is_candidate(self) -> bool:
        """Whether it can be its sweep's best case. If not, it is timed only for information."""
        return True

    def transfer_key(self, facts: Facts) -> Hashable:
        """Equal for cases of a sweep that make the same transfers, and so differ only by noise."""
        return self

    @property
    def measures_exposure(self) -> bool:
        """Whether it is also timed with communication off."""
        return False

    @property
    def measures_overlap(self) -> bool:
        """Whether its transfers are timed alone as well."""
        return self.measures_exposure

    @property
    def is_grouped(self) -> bool:
        """Whether several groups of ranks run it at once."""
        return False

    def rank_groups(self, hosts: Sequence[str]) -> list[list[int]]:
        return [list(range(len(hosts)))]

    @property
    def has_row_per_group(self) -> bool:
        return self.is_grouped

    @property
    def collective(self) -> Collective:
        """The one by which its bus bandwidth is calculated."""
        raise NotImplementedError

    def ranks_in(self, world_size: int) -> int:
        """The number of ranks that take part in one collective."""
        return self.group_size or world_size

    def bus_factor(self, world_size: int) -> float:
        return self.collective.bus_factor(self.ranks_in(world_size))

    def has_one_peer(self, world_size: int) -> bool:
        """Whether, on Gloo, a rank sends to one rank and receives from one at a time."""
        return self.ranks_in(world_size) <= 2

    def wire_s(self, world_size: int) -> float:
        """The least time that `size_bytes` takes on an emulated link; 0 on the native one."""
        rate_bit_s = link_bit_s(self.link)
        return 8 * self.size_bytes * self.bus_factor(world_size) / rate_bit_s if rate_bit_s else 0.0

    def least_transfer_s(self, world_size: int) -> float:
        """What an emulated link is certain to cost."""
        return self.wire_s(world_size)

    def repeating_command(self, command: str) -> str:
        """What measures it again and takes --launches. `command` is that of its run."""
        return re.sub(r" --launches \S+", "", command)

    def memory_bytes(self, cases: Sequence[Self], world: World, model: ModelProfile | None) -> int:
        """An estimate per rank, beyond torch itself, for `cases` like this one held together."""
        raise NotImplementedError

    @property
    def user_code(self) -> str | None:
        """The user's own code that it runs, as named on the command line."""
        return None

    @property
    def hang_hint(self) -> str:
        return ""

    def dry_run_notes(self, world: World) -> list[str]:
        return []

    def required_samples(self, is_reported: bool) -> set[str]:
        """What a stored result must have. `is_reported` says that it has a time from a log."""
        needed = {"compute_s": self.measures_exposure, "comm_s": self.measures_overlap}
        return {"time_s", *filter(needed.get, needed)}

    def check_stored(self, ranks: int, is_ok: bool) -> None:
        """Raises ValueError for settings that only a damaged file can have."""
        link_bit_s(self.link)
        # A log may fail before it names a size.
        if self.size_bytes < int(is_ok) or self.nominal_chunk_bytes < 0:
            raise ValueError("a size is not positive")

    @property
    def name(self) -> str:
        """Of its run."""
        return self.benchmark

    @property
    def subject(self) -> str:
        """Names its sweep in the progress display."""
        return format_bytes(self.size_bytes) if self.size_bytes else self.benchmark

    @property
    def link_name(self) -> str:
        return f"emulated {self.link} link" if self.emulated else "native link"

    @property
    def variant(self) -> str:
        """Its value on the swept axis, as a table cell."""
        return "whole" if self.chunk_bytes is None else format_bytes(self.chunk_bytes)

    @property
    def variant_name(self) -> str:
        """The same where no column title explains it."""
        return "whole message" if self.chunk_bytes is None else f"{self.variant} chunks"

    @property
    def short_name(self) -> str:
        """Tells it from other cases with the same title."""
        size = format_bytes(self.size_bytes)
        return f"{size} in {self.variant_name}" if self.chunk_bytes else size

    @property
    def labels(self) -> dict[str, str]:
        """Names for the settings that its sweep holds fixed."""
        labels = {}
        for name, setting in settings_of(type(self)).items():
            label, value = setting.label, getattr(self, name)
            if label and (setting.always_labeled or value != getattr(type(self), name)):
                labels[name] = label.format(value) if isinstance(label, str) else label(value)
        return labels

    @property
    def description(self) -> str:
        return joined(self.dtype, *self.labels.values())

    @property
    def title(self) -> str:
        return f"{self.benchmark} on the {self.link_name}: {self.description}"


def chunk_settings(chunk: Chunk) -> dict[str, Any]:
    is_fixed, is_uneven = isinstance(chunk, int), isinstance(chunk, tuple)
    return {
        "chunking": "fixed" if is_fixed else "uneven" if is_uneven else chunk,
        "chunk_bytes": chunk if is_fixed else None,
        "uneven_bytes": chunk if is_uneven else None,
    }


@cache
def case_types() -> dict[tuple[str, str | None], type[Case]]:
    """By benchmark and scope."""
    declared = declared_benchmarks()
    return {(one.name, c.scope): c for one in declared for c in (one.case, *one.other_cases)}


@cache
def case_settings() -> dict[str, Setting]:
    """The fields of all types of case."""
    return {name: one for case in case_types().values() for name, one in settings_of(case).items()}


@cache
def absent_settings() -> dict[str, Any]:
    return {name: setting.absent for name, setting in case_settings().items()}


def _read_case(values: Any) -> Any:
    if isinstance(values, Case):
        return values
    fields = values if isinstance(values, Mapping) else {}
    name, scope = fields.get("benchmark"), fields.get("scope")
    case_type = case_types().get((str(name), None if scope is None else str(scope)))
    # Ignoring a newer release's setting would have ranks measure different things.
    if case_type is None or fields.keys() - case_settings():
        raise ValueError(f"unknown benchmark or setting in {name!r}; upgrade commbench")
    return validator(case_type)(values)
