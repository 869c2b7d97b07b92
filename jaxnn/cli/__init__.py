"""The command line."""

import gc
import io
import sys
import warnings

import jax
import typer

from jaxnn.cli import process
from jaxnn.cli.bench import bench
from jaxnn.cli.convert import convert
from jaxnn.cli.demo import demo
from jaxnn.cli.eval import eval
from jaxnn.cli.finetune import finetune
from jaxnn.cli.flags import with_flags
from jaxnn.cli.inspect import inspect
from jaxnn.cli.prune import prune
from jaxnn.cli.quantize import quantize
from jaxnn.cli.run import run
from jaxnn.cli.verify import verify
from jaxnn.errors import Error, printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (demo, inspect, run, eval, verify, convert, finetune, prune, quantize, bench):
    app.command()(command)


@app.callback()
def about() -> None:
    """Run, fine-tune and write back shipped models, in JAX."""


def main() -> None:
    gc.freeze()  # Tracing makes the collector run often, and it need not visit what was imported.
    warnings.formatwarning = lambda message, *_, **__: f"warning: {with_flags(message)}\n"
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console may lack a label's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    process.keep_compiled_programs()
    try:
        with process.CompileNotice(), process.Notes():
            app(prog_name="jaxnn")
    except (Error, OSError) as error:
        sys.exit(f"error: {with_flags(error)}")
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "out of memory" not in str(error).lower():
            raise
        detail = f" ({printable(error)})" if str(error) else ""
        sys.exit(f"error: out of memory: try a smaller --size or --batch-size{detail}")
