"""The entry point. It imports only the command that was asked for, so that it starts fast."""

import importlib
import io
import os
import sys
from collections.abc import Sequence

import typer

from tokroof.cli.groups import expand_groups
from tokroof.errors import TokroofError, did_you_mean
from tokroof.report.terminal import printable

# Each has a module of its name with a function `command`, or a typer `app` of subcommands.
COMMANDS = (
    "estimate", "compare", "sweep", "plan", "simulate", "fits", "bench", "diagnose", "calibrate",
    "model", "models", "gpus", "prices", "detect", "ui", "score", "refit",
)  # fmt: skip
BAD_INPUT = 2


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"tokroof {version('tokroof')}")
        raise typer.Exit


def _root(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Will this LLM fit, how fast is it, why, and what does it cost?

    Start with: tokroof compare llama-2-7b t4 h100
    """


def build(names: Sequence[str] = COMMANDS) -> typer.Typer:
    """The application with these commands."""
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_root)
    for name in names:
        module = importlib.import_module(f"tokroof.cli.{name}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(expand_groups(module.command))
    return app


def _refuse(message: str) -> int:
    print(f"tokroof: {printable(message)}", file=sys.stderr)
    return BAD_INPUT


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit status."""
    first = arguments[0] if arguments else "--help"
    if not first.startswith("-") and first not in COMMANDS:
        return _refuse(f"No command {first!r}.{did_you_mean(first, COMMANDS)} See tokroof --help.")
    app = build([first] if first in COMMANDS else [] if first == "--version" else COMMANDS)
    try:
        status = app(list(arguments) or [first], prog_name="tokroof", standalone_mode=False)
    except TokroofError as error:
        return _refuse(str(error))
    except typer.TyperException as error:
        where = f"tokroof {first}" if first in COMMANDS else "tokroof"
        return _refuse(f"{error.format_message()} See {where} --help.")
    except typer.Abort:
        return 130
    return status if isinstance(status, int) else 0


def main() -> None:
    """The `tokroof` command."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has all it wants; silence the flush at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
