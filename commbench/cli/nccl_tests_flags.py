"""Translates the flags of nccl-tests to ours, or says what to use instead."""

from collections.abc import Container, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from commbench.core.errors import UsageError


class _Flag(NamedTuple):
    long: str
    # Our flag for the same value.
    ours: str | None = None
    advice: str = ""
    # The value at which it asks for what commbench does anyway.
    harmless: str | None = None


_NO_EQUIVALENT = "commbench calls NCCL through PyTorch, and has no such setting."
_FLAGS = {
    "-b": _Flag("--minbytes", "--sizes"),
    "-e": _Flag("--maxbytes", "--sizes"),
    "-f": _Flag("--stepfactor", "--sizes"),
    "-i": _Flag("--stepbytes", "--sizes"),
    "-n": _Flag("--iters", "--iters"),
    "-w": _Flag("--warmup_iters", "--warmup"),
    "-d": _Flag("--datatype", "--dtype"),
    "-o": _Flag("--op", "--op"),
    "-r": _Flag("--root", "--root"),
    "-g": _Flag("--ngpus", None, "Each GPU has a process of its own. Use --ranks {}.", "1"),
    "-t": _Flag("--nthreads", None, "Each GPU has a process of its own. Use --ranks {}.", "1"),
    "-c": _Flag("--check", None, "Omit it: results are always checked, after the timing.", "1"),
    "-m": _Flag("--agg_iters", None, "--chunks starts several calls before it waits.", "1"),
    "-N": _Flag("--run_cycles", None, "Use --launches {}.", "1"),
    "-z": _Flag("--blocking", None, "Use --mode isolated.", "0"),
    "-a": _Flag("--average", None, "Tables give the slowest rank, --format nccl-tests the mean."),
    "-T": _Flag("--timeout", None, "Use --timeout {}."),
    "-C": _Flag("--report_cputime", None, "--format json gives that time, as enqueue_s.", "0"),
    "-S": _Flag("--report_timestamps", None, "--format json gives the run's start.", "0"),
    "-J": _Flag("--output_file", None, "Use --format json > {}."),
    "-M": _Flag("--memory_report", None, "--dry-run estimates the memory.", "0"),
    "-G": _Flag("--cudagraph", None, "commbench does not capture CUDA graphs.", "0"),
    "-p": _Flag("--parallel_init", None, _NO_EQUIVALENT, "0"),
    "-y": _Flag("--stream_null", None, _NO_EQUIVALENT, "0"),
    "-R": _Flag("--local_register", None, _NO_EQUIVALENT, "0"),
    "-D": _Flag("--device_implementation", None, _NO_EQUIVALENT, "0"),
    "-V": _Flag("--device_cta_count", None, _NO_EQUIVALENT),
    "-x": _Flag("--cta_policy", None, "Set NCCL_CTA_POLICY.", "0"),
    "-u": _Flag("--unalign", None, _NO_EQUIVALENT, "0"),
}
_SHORT_OF = {flag.long: short for short, flag in _FLAGS.items()}
# Those of nccl-tests.
_DEFAULT_SIZE, _DEFAULT_STEP = "32M", "1M"


def translated(words: Sequence[str], own: Container[str], valued: Container[str]) -> list[str]:
    """`own` has the command's flags, and `valued` those of them that take a value."""
    kept: list[str] = []
    sweep: dict[str, str] = {}
    rest = iter(words)
    for word in rest:
        if not (found := _their_flag(word, own, rest)):
            kept += [word, *islice(rest, int(word in valued))]
            continue
        short, value = found
        flag = _FLAGS[short]
        if flag.ours == "--sizes":
            sweep[short] = value
        elif flag.ours and flag.ours in own:
            if value == "all":
                raise UsageError(f"{short} all: give one value, or list them in a suite.")
            kept.append(f"{flag.ours}={value}")
        # nccl-tests also ignores -o and -r where the collective has no reduction or root.
        elif short not in ("-o", "-r") and value != flag.harmless:
            advice = flag.advice.format(value) or "It does not apply to this command."
            raise UsageError(f"{short} ({flag.long}) is a flag of nccl-tests. {advice}")
    return kept + _size_flags(sweep, {word.partition("=")[0] for word in kept}, own)


def _their_flag(word: str, own: Container[str], rest: Iterator[str]) -> tuple[str, str] | None:
    name, _, value = word.partition("=") if word.startswith("--") else (word[:2], "", word[2:])
    if name in own or (short := _SHORT_OF.get(name, name)) not in _FLAGS:
        return None
    if not (value := value or next(rest, "")):
        raise UsageError(f"{name} needs a value.")
    return short, value


def _size_flags(sweep: dict[str, str], given: Container[str], own: Container[str]) -> list[str]:
    if not sweep:
        return []
    if "--sizes" in given:
        raise UsageError(f"Give --sizes or {next(iter(sweep))}, not both.")
    first, last = (sweep.get(flag, _DEFAULT_SIZE) for flag in ("-b", "-e"))
    has_factor = sweep.get("-f", "1") != "1"
    step = f"x{sweep['-f']}" if has_factor else f"+{sweep.get('-i', _DEFAULT_STEP)}"
    is_whole = "--chunks" in own and "--chunks" not in given and "--overlap" not in given
    return [f"--sizes={first}..{last}:{step}", *(["--chunks=none"] if is_whole else [])]
