"""The `commbench` program: its commands, and how errors become exit codes."""

from __future__ import annotations

import contextlib
import errno
import signal
import sys
import time
import traceback
from typing import Annotated, NoReturn

import typer

from commbench.cli import measure, predict, results
from commbench.cli.streams import ignore_closed_readers
from commbench.core.collectives import COLLECTIVES, PEER_SPELLINGS
from commbench.core.errors import ExplainedError, RunError, UsageError, flag_of
from commbench.core.knobs import SWITCHES
from commbench.core.plan import DDP_STEP, EMBEDDING_STEP, FSDP_STEP, PS_STEP, STEP_3D, TUNE
from commbench.core.text import printable
from commbench.launch.launcher import find_launcher

EXIT_USAGE, EXIT_FAILED, EXIT_INTERRUPTED = 2, 3, 130
RANK_0_FIRST_S = 2.5

_ABOUT = """What communication costs in multi-device training, and which chunk size to use.

\b
  commbench allreduce --sizes 1M..256M
  commbench ddp-step --model 60m
  commbench plot results/
"""
_STEP_HELP = {
    DDP_STEP: "Time a DistributedDataParallel training step over a sweep of bucket caps.",
    TUNE: "Find the bucket cap for your model: simulate all caps, then time the best few.",
    FSDP_STEP: "Time a fully sharded (FSDP) step over a sweep of layers a group.",
    STEP_3D: "Time a step split by tensors, by pipeline stages and by data.",
    PS_STEP: "Time a step in which workers push gradients to parameter servers.",
    EMBEDDING_STEP: "Time a recommender's step with its embedding tables split over the ranks.",
}
_SUITE_HELP = "Run a suite of benchmarks. Flags take the place of the suite's own settings."


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print(f"commbench {metadata.version('commbench')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            help="Show the version.",
            metavar="",
            callback=_print_version,
            is_eager=True,
        ),
    ] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        help=_ABOUT,
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    measuring = {
        name: (collective.help, "Collectives", measure.collective_flags(name))
        for name, collective in COLLECTIVES.items()
    }
    for name, text in _STEP_HELP.items():
        measuring[name] = (text, "Training steps", measure.step_flags(name))
    for name, (text, panel, own_flags) in measuring.items():
        command = measure.measuring_command(name, own_flags)
        app.command(name, help=text, rich_help_panel=panel)(command)
    app.command("run", help=_SUITE_HELP, rich_help_panel="Suites")(measure.suite_command())
    for reading in (results.show, results.plot, results.report, results.compare, results.diagnose):
        app.command(rich_help_panel="Results")(reading)
    app.command("import", rich_help_panel="Results")(results.import_logs)
    app.command(rich_help_panel="Results")(predict.predict)
    return app


def main() -> NoReturn:
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up stays ignored.
        if stop != signal.SIGHUP or signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    ignore_closed_readers()
    words = sys.argv[1:]
    words[:1] = [PEER_SPELLINGS.get(word, word) for word in words[:1]]
    code = _exit_code(_with_switch_values(words))
    if code == EXIT_INTERRUPTED and not _is_follower():
        print("Interrupted.", file=sys.stderr)
    sys.exit(code)


def _is_follower() -> bool:
    """Whether this is a launcher's rank other than 0."""
    with contextlib.suppress(UsageError):
        return (launcher := find_launcher(None)) is not None and launcher.rank > 0
    return False


def _with_switch_values(words: list[str]) -> list[str]:
    """A switch on its own means on. Typer has no option whose value may be left out."""
    switches = set(map(flag_of, SWITCHES))
    return [
        f"{word}=on" if word in switches and following.startswith("-") else word
        for word, following in zip(words, [*words[1:], "-"], strict=False)
    ]


def _exit_code(words: list[str]) -> int:
    try:
        build_app()(words, prog_name="commbench")
    except SystemExit as ending:
        return int(ending.code or 0)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except UsageError as error:
        # Bad usage hits every rank alike, and a launcher ends the rest once rank 0 has said so.
        with contextlib.suppress(KeyboardInterrupt):
            time.sleep(RANK_0_FIRST_S * (_is_follower() and not error.is_echo))
            _complain(error)
        return EXIT_USAGE
    except RunError as error:
        _complain(error)
        return EXIT_FAILED
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            traceback.print_exc()
        else:
            _complain(RunError(f"Cannot write {error.filename or 'the output'}: {error.strerror}."))
        return EXIT_FAILED
    except Exception:
        traceback.print_exc()
        return EXIT_FAILED
    return 0


def _complain(error: ExplainedError) -> None:
    if error.is_echo:
        return
    for line in error.details.splitlines():
        print(printable(line), file=sys.stderr)
    print(f"Error: {printable(str(error))}", file=sys.stderr)
