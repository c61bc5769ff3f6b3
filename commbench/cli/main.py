"""The `commbench` program: its commands, and how errors become exit codes."""

import contextlib
import errno
import gc
import signal
import sys
import time
import traceback
from collections.abc import Container
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup

from commbench.cli import jobs, measure, results
from commbench.cli.command import Command
from commbench.cli.streams import Streams
from commbench.core.errors import RunError, UsageError
from commbench.core.registry import benchmark_aliases, benchmarks
from commbench.core.version import __version__
from commbench.launch.launcher import find_launcher

EXIT_USAGE, EXIT_FAILED, EXIT_INTERRUPTED = 2, 3, 130
RANK_0_FIRST_S = 2.5

_ABOUT = """What communication costs in multi-device training, and which chunk size to use.

\b
  commbench allreduce --sizes 1M..256M
  commbench ddp-step --model 60m
  commbench plot results/
  commbench profile -- torchrun --nproc-per-node 8 train.py
"""


def commands() -> dict[str, Command]:
    measuring = map(measure.benchmark_command, benchmarks().values())
    # The help shows the benchmarks' panels, and then the panel that begins with `profile`.
    profile = jobs.PROFILE_COMMAND
    running = sorted([profile, *measuring], key=lambda one: one.panel == profile.panel)
    found = {one.name: one for one in (*running, measure.suite_command(), *results.COMMANDS)}
    return found | {"tune": jobs.taking_a_job(found["tune"])}


def _print_version(asked: bool) -> None:
    if asked:
        print(f"commbench {__version__}")
        raise typer.Exit


_VERSION = typer.Option(
    "--version", help="Show the version.", callback=_print_version, is_eager=True
)


def _root(version: Annotated[bool, _VERSION] = False) -> None:
    pass


class _NoPythonTypes:
    """Typer would print <str> after each argument, and <bool> after --help."""

    def get_params(self, context: Any) -> Any:
        params = super().get_params(context)  # type: ignore[misc]
        for param in params:
            if param.param_type_name == "argument" or param.is_flag:
                param.display_type_rich = lambda ctx: None
        return params


def build_app(chosen: Container[str]) -> typer.Typer:
    """Only the `chosen` commands get their flags, which takes most of the startup time."""
    app = typer.Typer(
        cls=type("Group", (_NoPythonTypes, TyperGroup), {}),
        help=_ABOUT,
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    kind = type("Command", (_NoPythonTypes, TyperCommand), {})
    for name, command in commands().items():
        callback = command.callback() if name in chosen else lambda: None
        app.command(name, cls=kind, help=command.help, rich_help_panel=command.panel)(callback)
    return app


def main() -> NoReturn:
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, SIGHUP stays ignored.
        if stop != signal.SIGHUP or signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, signal.default_int_handler)
    # Results are many objects that all stay alive, so frequent collections would only cost time.
    gc.set_threshold(200_000, 50, 100)
    streams = Streams()
    words = sys.argv[1:]
    words[:1] = [benchmark_aliases().get(word, word) for word in words[:1]]
    code = _exit_code(words)
    if lost := streams.lost_output():
        RunError(f"Cannot write the output: {lost.strerror}.").print_once()
        code = EXIT_FAILED
    if code == EXIT_INTERRUPTED and not _is_follower():
        print("Interrupted.", file=sys.stderr)
    # Skips the garbage collections at exit, which take 0.2 s with NumPy and Arrow loaded.
    gc.freeze()
    sys.exit(code)


def _is_follower() -> bool:
    """Whether this is a launcher's rank other than 0."""
    with contextlib.suppress(UsageError):
        return (launcher := find_launcher(None)) is not None and launcher.rank > 0
    return False


def _exit_code(words: list[str]) -> int:
    try:
        if command := commands().get(next(iter(words), "")):
            words = command.for_typer(words)
        build_app(words)(words, prog_name="commbench")
    except SystemExit as ending:
        return int(ending.code or 0)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except UsageError as error:
        # Every rank gets the same usage error. The launcher kills the rest once rank 0 exits.
        with contextlib.suppress(KeyboardInterrupt):
            if _is_follower() and not error.is_duplicate:
                time.sleep(RANK_0_FIRST_S)
            error.print_once()
        return EXIT_USAGE
    except RunError as error:
        error.print_once()
        return EXIT_FAILED
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            traceback.print_exc()
        else:
            target = error.filename or "the output"
            RunError(f"Cannot write {target}: {error.strerror}.").print_once()
        return EXIT_FAILED
    except Exception:
        traceback.print_exc()
        return EXIT_FAILED
    return 0
