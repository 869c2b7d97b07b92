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
from jaxnn.loaders.ncnn import weights_path
from tests.litert import Model, T
from tests.loaders.tflite_models import classifier, with_labels, with_sparse_kernel
from tests.mutations import in_bytes, in_fields, in_layers, in_lines, in_tokens, in_words, pick
from tests.ops import configurations, tflite_cases
from tests.ops.test_int8 import KINDS as QUANTIZABLE
from tests.oracle import write_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

ALL_CASES = bool(os.environ.get("JAXNN_ALL_CASES"))
ROUNDS, ORIGINALS, MUTANTS = (4, 30, 20) if ALL_CASES else (1, 8, 15)
DEMO = Path(jaxnn.__file__).parent / "cli" / "demo_files"
INT8_LINES = [
    "Gemm op 1 1 x y 3=1 5=1 6=1 8=5 9=70 10=4 18=411",
    "MultiHeadAttention op 1 1 x y 0=6 1=2 2=420 3=70 4=70 18=812",
    "Requantize op 1 1 x y 1=3 2=3 3=2 4=0.1,",
]
"""What `jaxnn.quantize` does not make."""


def use(path, feeds, thoroughly, table=None):
    """Loads a model. Thoroughly, it is also traced and saved in each format."""
    net = jaxnn.load(path)
    if table:
        net = jaxnn.quantize(net, table=table)
    if thoroughly:
        with suppress(jaxnn.Error):
            jaxnn.int8.save_table(net, path.with_name("saved.table"))
        with suppress(jaxnn.Error):
            net.dequantized()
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


def table_of(path):
    return path.with_suffix(".table")


def quantized(index, folder):
    """The embedded model first, and then a layer of each type that has an int8 form."""
    if index == 0:
        path, feeds = ncnn_model(0, folder)
    else:
        _, path, named = configurations.build(spread(QUANTIZABLE, index), index, folder)
        feeds = list(named.values())
    try:
        return jaxnn.quantize(jaxnn.load(path), [tuple(feeds)], method="minmax"), path, feeds
    except jaxnn.Error:  # The kernel that was drawn is an input.
        return quantized(index + 1, folder)


def int8_model(index, folder):
    if index % 3 == 1:
        path = write_model(folder, "Input x 0 1 x", spread(INT8_LINES, index // 3))
        net, feeds = jaxnn.load(path, seed=0), [np.zeros((3, 70), np.float32)]
    else:
        net, path, feeds = quantized(index, folder)
    jaxnn.save(net, path)
    return path, feeds


def model_with_table(index, folder):
    net, path, feeds = quantized(index, folder)
    jaxnn.int8.save_table(net, table_of(path))
    return path, feeds


def tflite_model(index, folder):
    whole = [classifier("int8"), classifier("float32"), with_sparse_kernel()]
    model = whole[index] if index < 3 else tflite_cases.draw(*spread(tflite_cases.CASES, index), 0)
    return model.write(folder / "model.tflite"), model.feeds


def with_subgraphs(index, folder):
    kinds = "WHILE", "READ_VARIABLE", "IF", "STABLEHLO_COMPOSITE", "STABLEHLO_SCATTER", "LSTM"
    model = tflite_cases.draw(kinds[index % len(kinds)], "float32", index)
    other, x, y = Model(model), T(np.float32([[0] * 4])), T(np.float32([[0]]))
    blocks = T(np.int8([[1, -8, 7, 0]]), [[0.5, 2]], stored=True, type="INT4", block=2)
    other.add("FULLY_CONNECTED", [x, blocks], [y], "FullyConnected").add(
        "Custom", [y], [T(y.values)], b"?"
    )
    other.signature("other", {"x": x}, {"y": y})
    return model.write(folder / "model.tflite"), model.feeds


def use_subgraphs(path, feeds, thoroughly):
    use(path, feeds, thoroughly)
    net = jaxnn.load(path)
    for name in net.signatures:
        net.signature(name).summary()
    jax.eval_shape(lambda: net.step(net.initial_state(), *feeds))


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


IN_PARAM = [in_bytes, in_tokens, in_lines, in_layers, in_layers, in_layers]
KINDS = {
    "param": Kind(ncnn_model, IN_PARAM),
    "bin": Kind(ncnn_model, [in_bytes, in_words], victim=weights_path),
    "int8 param": Kind(int8_model, IN_PARAM),
    "int8 bin": Kind(int8_model, [in_bytes, in_words], victim=weights_path),
    "table": Kind(
        model_with_table,
        [in_bytes, in_tokens, in_tokens, in_lines],
        victim=table_of,
        use=lambda path, feeds, thoroughly: use(path, feeds, thoroughly, table_of(path)),
    ),
    "param.bin": Kind(binary_model, [in_bytes, in_words, in_words]),
    "tflite": Kind(tflite_model, [in_bytes, in_words, in_words]),
    "tflite fields": Kind(tflite_model, [in_fields]),
    "subgraphs": Kind(with_subgraphs, [in_fields], use=use_subgraphs),
    "metadata": Kind(labelled_model, [in_bytes, in_words]),
    "task": Kind(bundle, [in_bytes, in_words]),
}


@pytest.mark.usefixtures("_quick_compiles")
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
