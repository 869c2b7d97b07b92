"""What the commands that train share."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jaxnn.cli.flags import with_flags
from jaxnn.data.labels import format_labels
from jaxnn.errors import located, printable
from jaxnn.files import contents
from jaxnn.formats.sidecars import labels_destination
from jaxnn.loaders.atomic import write_together
from jaxnn.net import Net
from jaxnn.tasks.finetuning.plan import DIGEST_LENGTH, Plan
from jaxnn.training.checkpoints import Checkpoints


@contextmanager
def checkpoints_of(output: Path) -> Iterator[Path]:
    """The folder to resume from, which goes once the work within has ended well."""
    yield (folder := Path(f"{output}.checkpoints"))
    for run in folder.glob("[0-9a-f]" * DIGEST_LENGTH + "/"):
        Checkpoints(run).delete()
    with suppress(OSError):  # It holds something of the user's.
        folder.rmdir()


def introduce(plan: Plan) -> None:
    training, validation = plan.training, plan.validation
    classes = f"{len(training.names)} classes: " if training.names else ""
    source = "" if validation.path == training.path else f" from {printable(validation.path)}"
    noun = training.files.noun
    counts = f"{len(training.examples)} {noun}s to train on, {len(validation.examples)} to validate"
    print(classes + counts + source, *map(with_flags, plan.notes), sep="\n")
    if plan.net.graph.is_quantized:
        print("it is trained as int8: --float is faster, and gives a float model")


def save(net: Net, output: Path) -> str:
    """Gives the names to tell the user."""
    with located(output):
        files, shown = contents(net, output, strict=True), [output]
        if labels := net.graph.labels:
            shown.append(labels_destination(output))
            files[shown[-1]] = [format_labels(labels)]
        write_together(files)
    return " and ".join(map(printable, shown))
