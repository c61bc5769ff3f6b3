"""The `commbench` program: its commands, and how errors become exit codes."""

from __future__ import annotations

import signal
import sys
import traceback
from typing import Annotated, NoReturn

import typer

from commbench.cli import measure, results
from commbench.cli.streams import ignore_closed_readers
from commbench.render.text import printable
from commbench.spec.collectives import COLLECTIVES, PEER_SPELLINGS
from commbench.spec.errors import RunError, UsageError
from commbench.spec.plan import DDP_STEP

EXIT_USAGE, EXIT_FAILED, EXIT_INTERRUPTED = 2, 3, 130

_ABOUT = """What communication costs in multi-device training, and which chunk size to use.

\b
  commbench allreduce --sizes 1M..256M
  commbench ddp-step --model 60m
  commbench plot results/
"""
_DDP_HELP = "Time a DistributedDataParallel training step, and find its best bucket cap."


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
        name: (collective.help, "Collectives", measure.collective_flags(collective))
        for name, collective in COLLECTIVES.items()
    }
    measuring[DDP_STEP] = (_DDP_HELP, "Training steps", measure.STEP_FLAGS)
    for name, (text, panel, own_flags) in measuring.items():
        command = measure.measuring_command(name, own_flags)
        app.command(name, help=text, rich_help_panel=panel)(command)
    for reading in (results.show, results.plot):
        app.command(rich_help_panel="Results")(reading)
    return app


def main() -> NoReturn:
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up stays ignored.
        if stop != signal.SIGHUP or signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    ignore_closed_readers()
    words = sys.argv[1:]
    words[:1] = [PEER_SPELLINGS.get(word, word) for word in words[:1]]
    code = _exit_code(words)
    if code == EXIT_INTERRUPTED:
        print("Interrupted.", file=sys.stderr)
    sys.exit(code)


def _exit_code(words: list[str]) -> int:
    try:
        build_app()(words, prog_name="commbench")
    except SystemExit as ending:
        return int(ending.code or 0)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except UsageError as error:
        _complain(error)
        return EXIT_USAGE
    except RunError as error:
        for line in error.details.splitlines():
            print(printable(line), file=sys.stderr)
        _complain(error)
        return EXIT_FAILED
    except Exception:
        traceback.print_exc()
        return EXIT_FAILED
    return 0


def _complain(error: Exception) -> None:
    print(f"Error: {printable(str(error))}", file=sys.stderr)
