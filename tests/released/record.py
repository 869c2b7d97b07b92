"""Records what a release offers and what it writes. Run it with that release on the path:

python tests/released/record.py tests/released/COMMIT
"""

import dataclasses
import enum
import importlib
import inspect
import json
import shutil
import sys
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import jax
import numpy as np
import typer
from PIL import Image

import jaxnn
from jaxnn.cli import app

MODULES = "jaxnn", "jaxnn.layers", "jaxnn.image", "jaxnn.heads", "jaxnn.int8"
IN_THE_DOCS = ("jaxnn.errors.Limit",)
MODEL = """7767517
4 4
Input data 0 1 data 0=4 1=4 2=3
Convolution conv 1 1 data conv 0=2 1=3 5=1 6=54 9=1
InnerProduct 123 1 1 conv logits 0=3 1=1 2=24
Softmax prob 1 1 logits prob
"""
CLASSES = "0 apple", "1 Birne", "2 梨"
DESCRIPTION = {"task": "classify", "mean": (1.0, 2.0, 3.0), "norm": (0.5,), "order": "bgr"}
FINETUNE = "finetune model.param photos -o tuned.param --epochs 2 --norm 1/255 --batch-size 3"
BATCHES = [np.random.default_rng(0).standard_normal((4, 3, 4, 4), np.float32)]


def loss(net, batch):
    return jax.vmap(net)(batch)[:, 0].mean()


def write_photos(folder):
    """Uncompressed, since a run knows its own checkpoints by the bytes of its photos."""
    for label, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for index in range(3):
            pixels = np.full((5, 5, 3), 20 * index, np.uint8)
            pixels[..., label] = 200
            Image.fromarray(pixels).save(folder / name / f"{index}.bmp")


def resolve(path):
    module, _, name = path.rpartition(".")
    try:
        owner = importlib.import_module(module)
    except ImportError:
        owner = resolve(module)
    fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
    return next((f for f in fields if f.name == name), None) or getattr(owner, name)


def arguments(value):
    """The name, the kind and the default of each, or None for what is not called."""
    uncalled = isinstance(value, enum.EnumType) or hasattr(value, "__origin__")
    if not callable(value) or uncalled or value is jaxnn.Error:
        return None

    def shown(default):
        return getattr(default, "__name__", "function") if callable(default) else repr(default)

    parameters = inspect.signature(value).parameters.values()
    return [[p.name, p.kind.name, shown(p.default)] for p in parameters]


def public_names():
    for name in MODULES:
        module = importlib.import_module(name)
        own = (
            key
            for key, x in vars(module).items()
            if key[0] != "_" and (key.isupper() or getattr(x, "__module__", None) == name)
        )
        yield from (f"{name}.{key}" for key in getattr(module, "__all__", own))
    yield from IN_THE_DOCS


def interface():
    found = {}
    for path in public_names():
        found[path] = arguments(value := resolve(path))
        if inspect.isclass(value):
            members = {*vars(value), *getattr(value, "__dataclass_fields__", ())}
            for name in sorted(name for name in members if name[0] != "_"):
                found[f"{path}.{name}"] = arguments(resolve(f"{path}.{name}"))
    return found


def flags():
    """For each command, its arguments in order and its options, with whether each is required."""
    return {
        name: {
            p.opts[0] if p.param_type_name == "option" else str(place): [p.opts, p.required]
            for place, p in enumerate(sorted(command.params, key=lambda p: p.param_type_name))
        }
        for name, command in typer.main.get_command(app).commands.items()
    }


def stored_data():
    Path("model.param").write_text(MODEL)
    jaxnn.save(jaxnn.load("model.param", seed=0), "model.param")
    net = jaxnn.load("model.param")
    for name in "described.param", "described.tflite":
        jaxnn.save(jaxnn.tasks.describe(net, **DESCRIPTION), name)
    int8 = jaxnn.quantize(net, BATCHES[0])
    jaxnn.save(int8, "int8.param")
    jaxnn.int8.save_table(int8, "int8.table")
    jaxnn.fit(net, BATCHES, loss, epochs=2, checkpoints="checkpoints")
    shutil.copytree("checkpoints", "further")
    jaxnn.fit(net, BATCHES, loss, epochs=3, checkpoints="further")
    jaxnn.save(net, "three_epochs.param")
    shutil.rmtree("further")

    write_photos(Path("photos"))
    with mock.patch("jaxnn.training.checkpoints.Checkpoints.delete"), suppress(SystemExit):
        app(FINETUNE.split())
    shutil.rmtree("photos")
    for marker in Path().rglob("commit_success.txt"):  # Its text is the folder's absolute path.
        marker.write_text("")


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        with chdir(folder):
            stored_data()
        shutil.copytree(folder, sys.argv[1])
    for name, content in {"interface": interface(), "flags": flags()}.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        Path(sys.argv[1], f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
