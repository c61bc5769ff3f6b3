"""Reads the JSON output of nccl-tests (-J) and of rccl-tests, as the tables that they print."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile, zip_longest

import msgspec

from commbench.core.collectives import NCCL_TESTS_NAMES
from commbench.core.errors import InputError
from commbench.core.grouping import group_by
from commbench.core.variables import performance_variables
from commbench.importers.logged import LogFormat
from commbench.importers.nccl_table import ListedRank, NcclTable
from commbench.importers.nccl_tests import read_test

_SHARED, _HALF = "size count type redop root", " time algbw busbw #wrong"


class _Device(msgspec.Struct):
    rank: int
    hostname: str
    group: int = 0
    pid: int = 0
    device: int = 0
    device_info: str = ""


class _Config(msgspec.Struct):
    devices: list[_Device] = []
    blocking_collectives: bool = False


class _Half(msgspec.Struct):
    alg_bw: float
    bus_bw: float
    # With -C, it has cpu_time instead.
    time: float
    nwrong: float | None = None


class _Result(msgspec.Struct):
    size: int
    count: int
    type: str
    redop: str = "none"
    root: str | int = -1
    out_of_place: _Half | None = None
    in_place: _Half | None = None


class _Verdict(msgspec.Struct):
    okay: bool | str = True
    count: int = 0
    bandwidth: float = 0.0

    @property
    def has_failed(self) -> bool:
        return self.okay in (False, "false")


class _Output(msgspec.Struct):
    results: list[_Result]
    args: list[str] = []
    env: list[str] = []
    nccl_version: int = 0
    config: _Config = msgspec.field(default_factory=_Config)
    out_of_bounds: _Verdict = msgspec.field(default_factory=_Verdict)
    average_bus_bandwidth: _Verdict = msgspec.field(default_factory=_Verdict)


class _RcclRow(msgspec.Struct, rename="camel"):
    name: str
    size: int
    type: str
    time: float
    alg_bw: float
    bus_bw: float
    in_place: int
    gpus: int = 0
    ranks: int = 0
    gpus_per_rank: int = 1
    redop: str = "none"
    wrong: str | int = msgspec.field(default="N/A", name="#wrong")


def tables_in(text: str) -> Iterator[NcclTable]:
    try:
        if '"bus_bw"' in text:
            yield _nccl_table(msgspec.json.decode(text, type=_Output, strict=False))
        elif text.lstrip().startswith("["):
            yield from _rccl_tables(msgspec.json.decode(text, type=list[_RcclRow], strict=False))
        else:
            decoder = msgspec.json.Decoder(_RcclRow, strict=False)
            yield from _rccl_tables(decoder.decode_lines(text))
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InputError(f"its JSON is cut short or damaged ({error})") from None


def _cells(time: float, algbw: float, busbw: float, wrong: object) -> list[str]:
    return [*(f"{value:.6f}" for value in (time, algbw, busbw)), str(wrong)]


def _nccl_table(output: _Output) -> NcclTable:
    names = ("out_of_place", "in_place")
    placements = [name for name in names if any(getattr(one, name) for one in output.results)]
    table = NcclTable(1, is_finished=True)
    table.header = {
        "heading": _SHARED + _HALF * len(placements),
        "placements": " ".join(placements).replace("_", "-"),
        "library": str(output.nccl_version),
    }
    stated = {
        "name": output.args and "_perf" in output.args[0] and output.args[0],
        "blocking": output.config.blocking_collectives,
        "wrong": output.out_of_bounds.has_failed and str(output.out_of_bounds.count),
        "too_slow": (average := output.average_bus_bandwidth).has_failed and str(average.bandwidth),
    }
    table.header |= {key: str(value) for key, value in stated.items() if value}
    table.environment = performance_variables(dict(one.partition("=")[::2] for one in output.env))
    for one in (device for device in output.config.devices if device.rank >= 0):
        place = str(one.group), str(one.pid), one.hostname, str(one.device), one.device_info
        table.ranks[one.rank] = ListedRank(*place)
    for number, row in enumerate(output.results, start=1):
        words = [
            str(row.size),
            str(row.count),
            row.type,
            row.redop or "none",
            str(row.root).strip(),
        ]
        for half in filter(None, (row.out_of_place, row.in_place)):
            wrong = "N/A" if half.nwrong is None else f"{half.nwrong:g}"
            words += _cells(half.time, half.alg_bw, half.bus_bw, wrong)
        table.rows.append((number, words))
    return table


def _rccl_tables(rows: Sequence[_RcclRow]) -> Iterator[NcclTable]:
    programs = {name.replace("_", ""): name for name in NCCL_TESTS_NAMES.values()}
    tests = group_by(rows, lambda row: (row.name, row.ranks * row.gpus_per_rank or row.gpus))
    for number, ((name, ranks), own) in enumerate(tests.items(), start=1):
        placements = sorted({bool(row.in_place) for row in own})
        table = NcclTable(number, is_finished=True, stated_ranks=ranks if ranks > 0 else None)
        table.header = {
            "tool": "rccl-tests",
            "name": programs.get(name.lower(), name),
            "heading": _SHARED + _HALF * len(placements),
            "placements": " ".join("in-place" if one else "out-of-place" for one in placements),
        }
        table.rows = list(enumerate(_rccl_rows(own, placements), start=1))
        yield table


def _rccl_rows(rows: Sequence[_RcclRow], placements: Sequence[bool]) -> Iterator[list[str]]:
    """The JSON has a row for each placement, and a table has them side by side."""
    cases = group_by(rows, lambda row: (str(row.size), "0", row.type, row.redop or "none", "-1"))
    for shared, own in cases.items():
        columns = ([row for row in own if bool(row.in_place) == one] for one in placements)
        for halves in zip_longest(*columns):
            cells = (_cells(h.time, h.alg_bw, h.bus_bw, h.wrong) for h in takewhile(bool, halves))
            yield [*shared, *chain(*cells)]


FORMAT = LogFormat(re.compile(r'\A\s*+[{\[](?=.*"bus(?:_bw|Bw)")', re.DOTALL), tables_in, read_test)
