"""Formats a comparison as text: a table, the differences between the sides, and a conclusion."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import astuple

from commbench.comparing.comparison import Comparison
from commbench.comparing.entries import ASSUMED_SPREAD, Entry, JobEntry
from commbench.comparing.gate import Gate
from commbench.comparing.log_noise import BANDWIDTH_SPREAD
from commbench.comparing.matching import SETTINGS, Matching
from commbench.core.grouping import group_by
from commbench.core.results import Result, Run, runs_among
from commbench.core.variables import comparable_variables, env_name, hidden_names, recordable
from commbench.diagnosis.kinds.hosts import busy_hosts
from commbench.diagnosis.nccl_setup import host_setups
from commbench.jobs.record import Job
from commbench.jobs.role_rows import RoleRow
from commbench.jobs.step_times import overhead_s
from commbench.reports.job_changes import COLUMNS, change_sentences, changed_figures
from commbench.reports.run_header import run_problems
from commbench.text.numbers import format_bytes, format_seconds
from commbench.text.table import ABSENT, Column, table_lines
from commbench.text.wording import counted, few, joined, printable, wrapped

MAX_LISTED = 20


def comparison_lines(comparisons: Sequence[Comparison]) -> list[str]:
    lines = []
    # `job_lines` shows the roles.
    listed = (one for one in comparisons if not _is_role(one.new))
    for title, section in group_by(listed, _title).items():
        columns: list[Column[Comparison]] = [
            Column("size", 9, lambda one: one.new.size_bytes or None, format_bytes),
            Column(section[0].new.names.axis, 9, lambda one: one.new.names.cell),
            Column("base", 8, lambda one: one.base, _time),
            Column("new", 8, lambda one: one.new, _time),
            Column("ratio", 7, lambda one: one.ratio and one.ratio.value, _factor),
            Column("95% CI", 15, _interval),
            Column(" verdict", 0, _verdict, " {}".format, left=True),
        ]
        lines += [*wrapped(title, indent="  "), *table_lines(columns, section), ""]
    return lines


def _is_role(entry: Entry) -> bool:
    return isinstance(entry, JobEntry) and isinstance(entry.row, RoleRow)


def job_lines(matching: Matching) -> list[str]:
    """For each pair of jobs, what changed."""
    lines = []
    sides = [
        group_by([*(pair[side] for pair in matching.pairs), *unmatched], lambda one: one.run)
        for side, unmatched in enumerate((matching.only_base, matching.only_new))
    ]
    for base, new in dict.fromkeys(
        (old.run, now.run) for old, now in matching.pairs if now.decides
    ):
        if isinstance(base, Job) and isinstance(new, Job) and not (base.totals or new.totals):
            lines += wrapped(f"From {base.name} to {new.name}")
            lines += [*table_lines(COLUMNS, changed_figures(sides[0][base], sides[1][new])), ""]
            changes = " ".join(change_sentences(base, new)) or "The calls are the same."
            for side, job in (("BASE", base), ("NEW", new)):
                if added_s := overhead_s(job):
                    changes += f" The profiler added {format_seconds(added_s)} to {side}'s step."
            lines += [*wrapped(changes), ""]
    return lines


def _title(one: Comparison) -> str:
    base, new = (dict.fromkeys(SETTINGS) | side.settings() for side in (one.base, one.new))
    # The subject already lists the variables that both sides share.
    old, now = (_env(side.run).items() for side in (one.base, one.new))
    base["env"], new["env"] = tuple(sorted(old - now)), tuple(sorted(now - old))
    changed = [name for name in SETTINGS if base[name] != new[name]]
    changes = (f"{name} {_value(base[name])} -> {_value(new[name])}" for name in changed)
    return "; ".join([_subject(one.base), *changes])


def _env(result: Result) -> dict[str, str]:
    return recordable(result.env) if isinstance(result, Run) else {}


def _subject(entry: Entry) -> str:
    world, group = entry.run.world, entry.settings()["group_index"]
    return joined(
        entry.names.title,
        counted(world.world_size, "rank"),
        world.backend,
        env_name(_env(entry.run)),
        entry.job,
        entry.place and f"on {few(entry.place)}",
        group is not None and f"group {group}",
    )


def _value(setting: Hashable) -> str:
    if isinstance(setting, tuple) and all(isinstance(part, tuple) for part in setting):
        return env_name(dict(setting)) or "none"
    if isinstance(setting, bool):
        return "yes" if setting else "no"
    return "unset" if setting is None else str(setting)


def _time(entry: Entry) -> str:
    return format_seconds(entry.time_s) if entry.time_s else entry.status


def _interval(one: Comparison) -> str | None:
    if not (one.ratio and one.ratio.lo and one.ratio.hi):
        return None
    return f"{_factor(one.ratio.lo)}..{_factor(one.ratio.hi)}{'~' if one.spread_assumed else ''}"


def _verdict(one: Comparison) -> str:
    if one.broke:
        return "BROKE"
    needed = one.launches_needed
    return f"{one.verdict} ({needed})" if needed else one.verdict or ABSENT


def _factor(ratio: float) -> str:
    return f"{ratio:.3f}" if ratio < 9.9995 else f"{ratio:.3g}"


def side_lines(matching: Matching) -> list[str]:
    """What the table does not show: different environments, unmatched cases and failed runs."""
    base, new = ([*dict.fromkeys(pair[side].run for pair in matching.pairs)] for side in (0, 1))
    lines = _listed("The environments differ", list(_differences(base, new)))
    lines = lines or (["The recorded environments are the same."] if matching.pairs else [])
    if hidden := [name for run in new for name in _hidden_variables(run)]:
        lines += wrapped(f"These values are not recorded, and may differ: {few(hidden, 8)}.")
    for side, entries in (("BASE", matching.only_base), ("NEW", matching.only_new)):
        entries = [one for one in entries if not _is_role(one)]
        cases = [
            f"{subject}: {few((entry.names.short for entry in own), MAX_LISTED)}"
            for subject, own in group_by(entries, _subject).items()
        ]
        lines += _listed(f"Only in {side}, {counted(len(entries), 'case')}", cases)
    if any(old.identity == now.identity for old, now in matching.pairs):
        lines += ["Both sides contain the same run, so its cases were compared with themselves."]
    if any(old.place and set(old.place) != set(old.run.hosts) for old, _ in matching.pairs):
        lines += ["Hosts that only NEW has were compared with others of BASE, in order of speed."]
    if matching.is_unordered:
        lines += wrapped(
            "A side has measured a case several times, and the logs do not say which is later. "
            "BASE's fastest time counts, and NEW's slowest."
        )
    elif matching.outdated:
        lines += ["Where one side has measured a case several times, the latest counts."]
    problems = [text for run in runs_among(dict.fromkeys(base + new)) for text in run_problems(run)]
    for side, runs in (("BASE", base), ("NEW", new)):
        problems += [
            f"{side}: {one.message}" for run in runs_among(runs) for one in busy_hosts(run)
        ]
    return lines + [line for text in problems for line in wrapped(text)]


def _hidden_variables(run: Result) -> list[str]:
    of_ranks = (comparable_variables(rank.environment) for rank in run.ranks[:1])
    return [name for one in (_env(run), *of_ranks) for name in hidden_names(one)]


def _listed(heading: str, items: Sequence[str]) -> list[str]:
    more = [f"and {len(items) - MAX_LISTED} more"] if len(items) > MAX_LISTED else []
    shown = (line for item in (*items[:MAX_LISTED], *more) for line in wrapped(f"  {item}", "    "))
    return [f"{heading}:", *shown] if items else []


def _differences(base: Sequence[Result], new: Sequence[Result]) -> Iterator[str]:
    old, now = _environment(base), _environment(new)
    for name in dict.fromkeys([*old, *now]):
        if old[name] != now[name]:
            before, after = (few(sorted(values)) or "unset" for values in (old[name], now[name]))
            yield f"{name}: {before} -> {after}"


def _environment(runs: Sequence[Result]) -> dict[str, set[str]]:
    """Every value that each property has on any rank."""
    found: dict[str, set[str]] = defaultdict(set)
    for run in runs:
        for host in host_setups(run):
            for name, text in (host.properties | host.settings).items():
                found[name] |= {text} if text else set()
        for rank in run.ranks:
            properties = {
                "launcher": run.world.launcher if isinstance(run, Run) else None,
                "hosts": rank.host,
                "device": rank.device_model,
                "interface": rank.interface,
                "cores per rank": rank.cores and str(len(rank.cores)),
                "scheduler": rank.scheduler,
                **rank.versions,
                **_env(run),
                **comparable_variables(rank.environment),
            }
            for name, value in properties.items():
                if value:
                    found[name].add(str(value))
    return found


def conclusion_lines(gate: Gate) -> list[str]:
    comparisons = [one for one in gate.comparisons if one.decides]
    counts: Counter[str] = Counter(
        "broke" if one.broke else one.verdict or "not timed" for one in comparisons
    )
    order = ("broke", "slower", "unclear", "same", "faster", "not timed")
    tally = ", ".join(f"{counts[name]} {name}" for name in order if counts[name])
    texts = [*_advice(comparisons), *gate.problems]
    if len(comparisons) < len(gate.comparisons):
        texts.insert(
            0, "A job's step alone decides. Its collectives only help to explain a change."
        )
    if gate.ratio and len(comparisons) > 1:
        ratio, low, high = map(_factor, astuple(gate.ratio))
        texts.append(f"Overall: {gate.verdict}, at {ratio} times BASE's time ({low}..{high}).")
    texts += [f"At a threshold of {100 * gate.threshold:g}%: {tally}."] if tally else []
    lines = [line for text in texts for line in wrapped(text)]
    return lines + (_settling_lines(gate) if gate.suspects and not gate.fails else [])


def _settling_lines(gate: Gate) -> list[str]:
    launches = max(one.launches_needed or 0 for one in gate.suspects)
    commands = (one.new.settling_command(launches) for one in gate.suspects)
    text = (
        f"NEW looks {gate.suspected_ratio - 1:.0%} slower, but the measurements are too noisy to "
        "prove it. To settle it, run this on the hosts of each side, and compare again:"
    )
    shown = list(dict.fromkeys(commands))[:MAX_LISTED]
    return ["", *wrapped(text), "", *(f"    {printable(command)}" for command in shown)]


def _advice(comparisons: Sequence[Comparison]) -> Iterator[str]:
    spreads = (
        one.new.spread
        for one in comparisons
        if isinstance(one.new, JobEntry) and one.spread_assumed
    )
    if any(isinstance(one.new, JobEntry) and one.launches_needed for one in comparisons):
        launches = max(one.launches_needed or 0 for one in comparisons)
        yield f"profile --launches {launches} on both sides may give a verdict."
    if assumed := max(spreads, default=None):
        yield (
            "~ marks an interval from the scatter of the job's steps or launches. It assumes that "
            f"runs differ by {assumed:.0%} beyond that, or by {ASSUMED_SPREAD:.0%} with one step."
        )
    comparisons = [one for one in comparisons if not isinstance(one.new, JobEntry)]
    unclear = [one for one in comparisons if one.verdict == "unclear"]
    of_two_logs = {
        one.base.run.is_imported and one.new.run.is_imported
        for one in comparisons
        if one.spread_assumed
    }
    if True in of_two_logs:
        yield (
            "~ marks an interval from the scatter of the logs' sizes and tests. It assumes that "
            f"launches differ by at least {BANDWIDTH_SPREAD:.0%}, and by up to "
            f"{ASSUMED_SPREAD:.0%} for small messages or a log with few sizes."
        )
    if False in of_two_logs:
        yield (
            f"~ marks an interval that assumes that launches differ by {ASSUMED_SPREAD:.0%} (less "
            "on an emulated link), because BASE or NEW has too few to estimate that."
        )
    if of_logs := sum(one.has_log for one in unclear):
        yield f"A log is a single launch, which leaves {counted(of_logs, 'case')} unclear."
    needed = [one.launches_needed for one in unclear if one.takes_launches]
    if known := list(filter(None, needed)):
        yield (
            f"--launches {max(known)} on both sides may give a verdict for "
            f"{counted(len(known), 'case')}; each unclear row shows its own count in parentheses."
        )
    if None in needed:
        yield (
            f"Not even 100 launches would settle {counted(needed.count(None), 'case')}: the change "
            "is too close to the threshold for this noise. Use another --threshold, or a quieter "
            "machine."
        )
