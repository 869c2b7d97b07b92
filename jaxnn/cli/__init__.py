"""The command line."""

import gc
import io
import sys
import warnings
from importlib import import_module
from pathlib import Path

import typer

from jaxnn.cli.allocator import restart_with_huge_pages
from jaxnn.cli.arguments import COMMANDS, Bench, is_long
from jaxnn.cli.flags import with_flags
from jaxnn.errors import Error, located, printable
from jaxnn.loaders.atomic import check_local

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
"""Tracing makes many that live long, and Python's default would visit them again and again."""


def _carry_out(args: object) -> None:
    """Only now is JAX imported, with as much of the library as this command needs."""
    if model := getattr(args, "model", None):
        _check_exists(model)
        if is_long(args):
            if not isinstance(args, Bench):  # It measures what a program of the user's would get.
                restart_with_huge_pages()
            print(f"loading {printable(model)}...", file=sys.stderr, flush=True)
    gc.disable()  # Imports leave little garbage, and later collections need not visit the rest.
    from jaxnn.cli import process

    name = type(args).__name__.lower()
    command = getattr(import_module(f"jaxnn.cli.{name}"), name)
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    gc.enable()
    with process.set_up(keeps_traces=name in ("run", "eval")):
        command(args)


def _check_exists(model: Path) -> None:
    with located(model):
        check_local(model)
        if not any(map(Path.is_file, model.parents)):  # It may be in a bundle.
            model.stat()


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
