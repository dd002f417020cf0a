"""The `dino` command. Heavy imports wait inside the commands, so that help is quick."""

import atexit
import gc
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from functools import wraps
from itertools import zip_longest
from types import FrameType
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from dinocli import __version__
from dinocli.cli import answer_commands, feature_commands, flags, model_commands
from dinocli.cli.console import guard_streams, mode, say, show_notices
from dinocli.errors import DinoError, Stopped
from dinocli.launching import own_rank, stop_signals, wanted_ranks


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_flag_types(super().get_params(ctx))


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """An option takes a fixed number of values, so `--range auto` and `--duplicates` get theirs here."""
        words: list[str] = []
        for word, following in zip_longest(args, args[1:], fillvalue=""):
            words += ["--range", "auto"] if word == "--range=auto" else [word]
            is_bare = word == "--duplicates" and not re.fullmatch(
                r"[-+]?[0-9.,]+(e-?[0-9]+)?%?|auto", following
            )
            if is_bare or words[-2:] == ["--range", "auto"]:
                words.append("auto")
        return super().parse_args(ctx, words)

    def get_params(self, ctx: Any) -> list[Any]:
        return _without_flag_types(super().get_params(ctx))


def _without_flag_types(parameters: list[Any]) -> list[Any]:
    """Typer would print <bool> beside a flag, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


app = typer.Typer(
    cls=_Group,
    help="Train a vision model on your own unlabelled images, check that it is better, "
    "and get answers from a few labels."
    "\n\nStart with: dino train refine --data images/",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"dino {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    quiet: flags.Quiet = False,
    debug: flags.Debug = False,
) -> None:
    show_notices()


def _explained(command: Callable[..., None]) -> Callable[..., None]:
    """Turn every failure into one message and an exit status."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        try:
            command(**arguments)
            sys.stdout.flush()
        except typer.Exit:
            raise
        except KeyboardInterrupt as stop:
            if not own_rank():
                say(str(stop) or "Stopped.")
            status = getattr(stop, "exit_status", 130)
            if wanted_ranks() > 1:  # FSDP keeps Gloo's threads, which may abort Python as it shuts down
                sys.stdout.flush()
                os._exit(status)
            raise typer.Exit(status) from None
        except Exception as error:
            if own_rank():
                # If the first rank has the same error, it says so and we are stopped meanwhile.
                time.sleep(3)
            if mode.debug:
                import traceback

                traceback.print_exc()
            known = isinstance(error, DinoError | OSError)
            say(
                str(error) if known else f"{type(error).__name__}: {error} (--debug shows where)",
                f"Error on rank {own_rank()}: " if own_rank() else "Error: ",
                "bold red",
            )
            raise typer.Exit(getattr(error, "exit_status", 1)) from None
        finally:
            mode.quiet = mode.debug = False

    return run


def _add(
    group: typer.Typer, name: str, command: flags.Command, shared: flags.Flags, summary: str | None = None
) -> None:
    group.command(name, cls=_Command, help=summary)(_explained(flags.with_flags(command, shared)))


_EVERY_FLAG = {**flags.FEATURES, **flags.READING}
_add(app, "train", model_commands.train, flags.READING)
_FOR_CLASSES = _EVERY_FLAG | {"pool": (flags.PoolForClasses, None)}
_add(app, "audit", answer_commands.audit, _FOR_CLASSES | {"max_bad_share": (flags.MaxBadShare, 1)})
_add(app, "select", answer_commands.select, _FOR_CLASSES)
_add(app, "predict", answer_commands.predict, _FOR_CLASSES)
_add(app, "anomalies", answer_commands.anomalies, answer_commands.ANOMALY_FLAGS)
_add(
    app, "embed", feature_commands.embed, {name: each for name, each in _EVERY_FLAG.items() if name != "pool"}
)
_add(app, "neighbors", feature_commands.neighbors, _EVERY_FLAG)
_add(app, "knn-eval", answer_commands.knn_eval, _EVERY_FLAG)
_add(app, "evaluate-knn", answer_commands.knn_eval, _EVERY_FLAG, "The same as knn-eval.")
_add(app, "linear-eval", answer_commands.linear_eval, _EVERY_FLAG)
for _command in (model_commands.export, model_commands.report, model_commands.info, model_commands.recipes):
    _add(app, _command.__name__, _command, {})
_pictures = typer.Typer(
    cls=_Group, help="Draw what a model sees, or what a recipe shows it.", no_args_is_help=True
)
for _picture in (feature_commands.pca, feature_commands.attention, feature_commands.crops):
    _add(_pictures, _picture.__name__, _picture, flags.READING)
app.add_typer(_pictures, name="visualize")


def _stop(number: int, _: FrameType | None) -> None:
    raise Stopped(number)


def main() -> None:
    # Full collections walk all of torch's objects on import and at exit, which is slow.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
    # As an exception, so that half-written files are cleared away.
    for number in set(stop_signals()) - {signal.SIGINT}:
        signal.signal(number, _stop)
    guard_streams()
    try:
        app(prog_name="dino")
    finally:
        sys.stdout.flush()
