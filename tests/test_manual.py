"""The samples in the README and in `docs/`, each page from top to bottom in a folder of its own."""

import inspect
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from scipy.io import wavfile

import jaxnn
from jaxnn.cli import app
from jaxnn.cli.demo import FILES
from jaxnn.inspection import timing
from jaxnn.ops.custom import DEFINITIONS
from jaxnn.ops.ncnn import LAYER_TYPES
from tests.cli.test_run_video import film
from tests.formats.test_signatures import write_codec
from tests.language_models import write_language_model
from tests.loaders.tflite_models import classifier
from tests.ops.tflite_cases import draw
from tests.oracle import write_model
from tests.tasks import ocr, shapes
from tests.tasks.sounds import spotter, write_tones
from tests.tasks.test_embed import embedder_in, write_classes
from tests.tasks.yolos import NAMES, write_yolo, yolo

ROOT = Path(__file__).parent.parent
PREAMBLE = """
import jax, jax.numpy as jnp, jaxnn, numpy as np, optax
from flax import nnx

net = jaxnn.load("model.param")
with np.load("held_out.npz") as digits:
    xs, labels = digits["pixels"][:16] / np.float32(16), digits["labels"][:16].astype(int)
x, batches, held_out = xs[0], [(xs[:8], labels[:8])], [(xs[8:], labels[8:])]

def loss(net, batch):
    logits = jax.vmap(net)(batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
"""
SHORTENED = {"finetune": "--epochs=1", "prune": "--epochs=1", "quantize": "--steps=1"}
"""Added to the commands that would take long."""
TO_LEARN = {("finetune", "yolov8n_pose.tflite"): "--epochs=8 --batch-size=1"}
"""Random keypoints already score, so one short epoch would make them better or worse by chance."""

SQUEEZENET = [
    "Input data 0 1 data 0=227 1=227 2=3",
    "Convolution conv1 1 1 data conv1 0=16 1=2 3=32 5=1 6=192 9=1",
    "Convolution conv10 1 1 conv1 conv10 0=10 1=1 5=1 6=160",
    "Pooling pool10 1 1 conv10 pool10 0=1 4=1",
    "Softmax prob 1 1 pool10 prob",
]
NANODET = [
    "Input data 0 1 data",
    "Convolution head 1 1 data head 0=34 1=1 3=32 6=102",
    "Reshape flat 1 1 head flat 0=-1 1=34",
    "Permute rows 1 1 flat rows 0=1",
    "Slice parts 1 2 rows scores distances -23300=2,2,32 1=1",
]
DECODER = [
    "Input x 0 1 x",
    "Input mask 0 1 mask",
    "MultiHeadAttention attention 2 1 x mask y 0=8 1=2 2=8192 3=1024 4=1024 5=1",
]


def samples(page):
    """Each block of Python with the text shown as its output, and each `jaxnn` command."""
    pattern = r"^```(\w+)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?"
    text = page.read_text(encoding="utf-8")
    for match in re.finditer(pattern, text, re.DOTALL | re.MULTILINE):
        language, code, shown = match.groups("")
        if language == "python":
            lines_before = "\n" * text.count("\n", 0, match.start(2))  # For tracebacks.
            yield compile(lines_before + code, page, "exec"), shown
        elif language == "sh":
            for line in re.findall(r"^jaxnn (.*)", code.replace("\\\n", ""), re.MULTILINE):
                yield shlex.split(line, comments=True), ""


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if any(samples(page))
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The embedded model, and stand-ins for the other files that the samples name."""
    folder = tmp_path_factory.mktemp("manual")
    for name in ("model.param", "model.bin", "other.bin"):
        shutil.copy(FILES / f"digits{Path(name).suffix}", folder / name)
    shutil.copy(FILES / "held_out.npz", folder)
    for name, lines in {"squeezenet": SQUEEZENET, "nanodet": NANODET, "decoder": DECODER}.items():
        path = write_model(folder, *lines, name=name)
        jaxnn.save(jaxnn.load(path, seed=0), path)
    (folder / "language").mkdir()
    write_language_model(folder / "language")
    classifier("float32").write(folder / "face.tflite")
    write_codec(folder / "codec.tflite")
    draw("READ_VARIABLE", "float32", 0).write(folder / "stream.tflite")
    sounds = jaxnn.from_jax(
        lambda x: x[:3] ** 2, np.zeros(400, np.float32), format="tflite", check=False
    )
    jaxnn.save(jaxnn.tasks.describe(sounds, sample_rate=8000), folder / "yamnet.tflite")
    wavfile.write(folder / "dog.wav", 8000, np.arange(500, dtype=np.int16))
    jaxnn.save(spotter("tflite", 49, 10), folder / "spotter.tflite")
    write_tones(folder / "words", 2)
    photo = Image.radial_gradient("L").resize((40, 30))
    photo.save(folder / "cat.jpg")
    film(folder / "clip.mp4", [0, 40])
    for turn, name in enumerate(["cats", "dogs"]):
        (folder / "photos" / name).mkdir(parents=True)
        for index in range(3):
            photo.rotate(45 * turn + index).save(folder / "photos" / name / f"{index}.jpg")
    jaxnn.save(yolo("v8 raw", "ncnn", NAMES), folder / "yolov8n.param")
    write_yolo(folder, train=2, valid=2)
    jaxnn.save(shapes.yolo("tflite", (17, 3)), folder / "yolov8n_pose.tflite")
    shapes.write(folder / "tubes", points=2, train=64, val=8)
    (folder / "names.txt").write_text("\n".join("abcdefghij"), encoding="utf-8")
    ocr.write_stand_ins(folder)
    jaxnn.save(embedder_in(folder), folder / "embedder.param")
    write_classes(folder / "faces", 2, each=4)
    return folder


@pytest.mark.usefixtures("_quick_compiles")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_it_shows(
    page, files, tmp_path, jaxnn_command, capsys, monkeypatch
):
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)
    shutil.copytree(files, tmp_path, dirs_exist_ok=True)
    names = {"__name__": "__main__"}
    exec(PREAMBLE, names)
    with mock.patch.dict(LAYER_TYPES), mock.patch.dict(DEFINITIONS):  # Samples add to them.
        for sample, shown in samples(page):
            if isinstance(sample, list):
                options = TO_LEARN.get(tuple(sample[:2])) or SHORTENED.get(sample[0], "")
                result = jaxnn_command(*sample, *options.split())
                assert not result.failed, (sample, result.out, result.err)
                if "-o" in sample:
                    assert Path(sample[sample.index("-o") + 1]).exists(), sample
            else:
                exec(sample, names)
                assert shown in capsys.readouterr().out


def code_in(page):
    """The names that begin a piece of inline code."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return set(re.findall(r"`([\w. ]+)[^`\n]*`", text))


def test_the_api_page_has_every_public_name():
    names = {*jaxnn.__all__, *jaxnn.layers.__all__} - {"int8"}  # That one has a section.
    names |= {f"int8.{name}" for name in jaxnn.int8.__all__}
    names |= {f"tasks.{name}" for name in jaxnn.tasks.__all__}
    names |= {f"net.{name}" for name in vars(jaxnn.Net) if not name.startswith("_")}
    assert names - code_in("api.md") == set()


def test_the_command_line_page_has_every_command():
    names = {f"jaxnn {command.name}" for command in app.registered_commands}
    assert names - code_in("command-line.md") == set()


def test_the_readme_links_to_every_page_and_notebook():
    links = re.findall(r"\]\((.*?)\)", (ROOT / "README.md").read_text(encoding="utf-8"))
    wanted = {*ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.ipynb")}
    assert wanted - {ROOT / link for link in links} == set()


def test_every_public_function_has_an_example():
    modules = jaxnn, jaxnn.layers, jaxnn.int8, jaxnn.tasks
    public = [getattr(module, name) for module in modules for name in module.__all__]
    for owner in (jaxnn.Net, jaxnn.image, jaxnn.heads):
        own = (x for name, x in vars(owner).items() if not name.startswith("_"))
        public += [
            x for x in own if getattr(x, "__module__", None) in (owner.__name__, "jaxnn.net")
        ]
    functions = [x for x in public if callable(x) and not inspect.isclass(x)]
    assert [x.__name__ for x in functions if ">>>" not in x.__doc__] == []
