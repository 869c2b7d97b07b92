"""Whatever is done to a file, the outcome is a net or a `jaxnn.Error`."""

import os
import shutil
import zipfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxnn
from tests.loaders.tflite_models import classifier, with_labels, with_sparse_kernel
from tests.mutations import in_bytes, in_fields, in_layers, in_lines, in_tokens, in_words, pick
from tests.ops import configurations, tflite_cases

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

ALL_CASES = bool(os.environ.get("JAXNN_ALL_CASES"))
ROUNDS, ORIGINALS, MUTANTS = (4, 30, 20) if ALL_CASES else (1, 8, 15)
DEMO = Path(jaxnn.__file__).parent / "cli" / "demo_files"


def use(path, feeds, thoroughly):
    """Loads a model. Thoroughly, it is also traced and saved in each format."""
    net = jaxnn.load(path)
    if thoroughly:
        with suppress(jaxnn.Error):
            jax.eval_shape(net, *feeds)
        for name in ("saved.param", "saved.param.bin", "saved.tflite"):
            with suppress(jaxnn.Error):
                jaxnn.save(net, path.with_name(name))


def ncnn_model(index, folder):
    """The embedded model first, and then a layer of each type."""
    if index == 0:
        shutil.copy(DEMO / "digits.bin", folder)
        path = Path(shutil.copy(DEMO / "digits.param", folder))
        return path, [np.zeros(jaxnn.load(path).input_shapes[0], np.float32)]
    _, path, feeds = configurations.build(spread(configurations.DRAWERS, index), index, folder)
    return path, list(feeds.values())


def binary_model(index, folder):
    path, feeds = ncnn_model(index, folder)
    jaxnn.save(jaxnn.load(path), folder / "binary.param.bin")
    return folder / "binary.param.bin", feeds


def tflite_model(index, folder):
    whole = [classifier("int8"), classifier("float32"), with_sparse_kernel()]
    model = whole[index] if index < 3 else tflite_cases.draw(*spread(tflite_cases.CASES, index), 0)
    return model.write(folder / "model.tflite"), model.feeds


def labelled_model(index, folder):
    path, feeds = tflite_model(index % 2, folder)
    path.write_bytes(with_labels(path.read_bytes(), b"a\nb\nc\nd\ne\n"))
    return path, feeds


def bundle(index, folder):
    path, feeds = tflite_model(index, folder)
    with zipfile.ZipFile(folder / "model.task", "w", index % 2 * zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), archive.compression)
    return folder / "model.task", feeds


def spread(cases, index):
    """Neighbouring indices give unlike cases, and enough of them give all."""
    return list(cases)[index * 1009 % len(cases)]


@dataclass
class Kind:
    """`make` writes a model, and gives its path and inputs. `victim` is the file to damage."""

    make: Callable
    mutations: list
    victim: Callable = Path
    use: Callable = use


KINDS = {
    "param": Kind(ncnn_model, [in_bytes, in_tokens, in_lines, in_layers, in_layers, in_layers]),
    "bin": Kind(ncnn_model, [in_bytes, in_words], victim=lambda path: path.with_suffix(".bin")),
    "param.bin": Kind(binary_model, [in_bytes, in_words, in_words]),
    "tflite": Kind(tflite_model, [in_bytes, in_words, in_words]),
    "tflite fields": Kind(tflite_model, [in_fields]),
    "metadata": Kind(labelled_model, [in_bytes, in_words]),
    "task": Kind(bundle, [in_bytes, in_words]),
}


@pytest.mark.parametrize("round", range(ROUNDS))
@pytest.mark.parametrize("name", KINDS)
def test_a_damaged_file_gives_a_net_or_an_error(name, round, tmp_path):
    kind, outcomes = KINDS[name], Counter()
    for index in range(round * ORIGINALS, (round + 1) * ORIGINALS):
        path, feeds = kind.make(index, tmp_path)
        clean = (victim := kind.victim(path)).read_bytes()
        for trial in range(MUTANTS):
            rng, data = np.random.default_rng([index, trial]), clean
            for _ in range(1 if in_fields in kind.mutations else pick(rng, [1, 1, 2, 3])):
                data = pick(rng, kind.mutations)(rng, data)
            victim.write_bytes(data)  # After a failure, it is the file that failed.
            try:
                kind.use(path, feeds, thoroughly=trial % 3 == 0)
                outcomes["loaded"] += 1
            except jaxnn.Error as error:
                assert str(error).isprintable()  # noqa: PT017
                outcomes["refused"] += 1
    assert outcomes.keys() == {"loaded", "refused"}
