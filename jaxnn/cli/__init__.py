"""The command line."""

import io
import sys
import warnings
from importlib import import_module

import typer

from jaxnn.cli.arguments import COMMANDS
from jaxnn.cli.flags import with_flags
from jaxnn.errors import Error


def _carry_out(args: object) -> None:
    """Only now is JAX imported, with as much of the library as this command needs."""
    from jaxnn.cli import process

    name = type(args).__name__.lower()
    command = getattr(import_module(f"jaxnn.cli.{name}"), name)
    with process.set_up():
        command(args)


app = typer.Typer(
    help="Run, fine-tune and write back shipped models, in JAX.",
    result_callback=_carry_out,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for declaration in COMMANDS:
    app.command(declaration.__name__.lower())(declaration)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {with_flags(message)}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console may lack a label's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="jaxnn")
    except (Error, OSError) as error:
        sys.exit(f"error: {with_flags(error)}")
