"""The commands that run the user's own job: `profile`, and `tune` with a command."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from commbench import api
from commbench.cli.command import FORMAT, RESULT_FOLDER, VERBOSE, Argument, Command
from commbench.cli.results import export
from commbench.core.errors import UsageError, flag_of
from commbench.jobs.running.options import JOB_OPTIONS, PANEL, PROFILE_OPTIONS, TUNE_OPTIONS

if TYPE_CHECKING:
    from commbench.core.results import Result

_OUTPUT = {"out": RESULT_FOLDER, "format": FORMAT, "verbose": VERBOSE}
_COMMAND = Argument(
    "-- COMMAND",
    "Your job's command, unchanged, as in: torchrun --nproc-per-node 8 train.py",
    list[str],
)
_PROFILE_HELP = (
    "Trace a few steps of your own training job, and say what limits them.\n\n"
    "It runs the command, traces every rank after warm-up, and stops the job. The script really "
    "runs, with whatever it writes. If the job hangs or fails, it names the ranks at fault."
)
_TUNE_HELP = (
    "\n\nWith -- COMMAND, it times settings in turns inside your own job: DDP's bucket size, or "
    "FSDP2's resharding and prefetching. Then it stops the job."
    " It edits no file, but the script really runs for 130 steps or more, with whatever it "
    "writes: checkpoints, logs and experiment trackers. These flags then apply: "
    f"{', '.join(map(flag_of, TUNE_OPTIONS))}."
)


def _run(
    task: str, command: list[str], out: str, format: str, verbose: bool, **options: Any
) -> None:
    is_table, shown = format == "table", dict[str, "Result"]()

    def show(run: Result) -> None:
        stream = sys.stdout if is_table else sys.stderr
        api.print_run(run, verbose, stream)
        shown[run.run_id] = run
        stream.flush()

    try:
        # Data for a program must not be mixed with the job's own output.
        api.run_users_job(task, command, out, options, show, output=1 if is_table else 2)
    finally:
        # The report of a stall is removed if the job goes on.
        kept = [one for one in shown.values() if one.path is None or one.path.exists()]
        if kept and not is_table:
            export(kept, format, verbose)


def _profile(command: list[str] | None, **given: Any) -> None:
    _run("profile", command or [], **given)


PROFILE_COMMAND = Command(
    "profile", _PROFILE_HELP, PANEL, _profile, PROFILE_OPTIONS | _OUTPUT, {"command": _COMMAND}
)


def taking_a_job(tune: Command) -> Command:
    """`tune`, which then works on a model or on a command."""
    timeout = replace(
        tune.flags["timeout"],
        help=f"{tune.flags['timeout'].help} Default: {tune.flags['timeout'].default:g}, or "
        f"{TUNE_OPTIONS['timeout'].default:g} with a command.",
        default=None,
    )
    flags = {**tune.flags, **JOB_OPTIONS, "timeout": timeout}

    def either(command: list[str] | None, **given: Any) -> None:
        applying = (TUNE_OPTIONS | _OUTPUT).keys() if command else tune.flags.keys()
        for name in (name for name in flags if name not in applying):
            if given.pop(name) != flags[name].default:
                kind = (
                    "to a model, not to a job's command" if command else "to a job: add -- COMMAND"
                )
                raise UsageError(f"{flag_of(name)} applies {kind}.")
        if command:
            _run("tune", command, **given)
        else:
            tune.function(**given)

    arguments = {"command": _COMMAND}
    return replace(
        tune, help=tune.help + _TUNE_HELP, function=either, flags=flags, arguments=arguments
    )
