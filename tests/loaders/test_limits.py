"""A file that asks for too much is refused, before any of it is allocated."""

import io
import struct
import tracemalloc
import zipfile
from pathlib import Path

import flatbuffers
import jax
import numpy as np
import pytest

import jaxnn
from jaxnn.errors import Limit
from tests.litert import Model, T, const, packed, schema
from tests.loaders.tflite_models import classifier, with_labels, with_sparse_kernel
from tests.oracle import normal, write_model

MEGABYTE = 2**20


def assert_refused(path, message, **options):
    tracemalloc.start()
    try:
        with pytest.raises(jaxnn.Error, match=rf"{path.name}: .*{message}"):
            jaxnn.load(path, **options)
        assert tracemalloc.get_traced_memory()[1] < 16 * MEGABYTE
    finally:
        tracemalloc.stop()


def written(path, data):
    path.write_bytes(data)
    return path


def zipped(name, data, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(result := io.BytesIO(), "w", compression) as archive:
        archive.writestr(name, data)
    return result.getvalue()


GRAPHS = {
    "100,001 layers": b"7767517\n100001 1\nInput x 0 1 x",
    "999,999,999 blobs": b"7767517\n1 999999999\nInput x 0 1 x",
    "lines, but the limit": b"7767517\n1 1\nInput x 0 1 x" + b"\r" * 1_000_001,
    "line 3: .*bytes in a line": b"7767517\n1 1\nInput x 0 1 x 9=" + b"1," * (MEGABYTE // 2),
    "2,147,483,647 layers": struct.pack("<3i", 7767517, 2**31 - 1, 1),
    "100000 layers in 12 bytes": struct.pack("<3i", 7767517, 100_000, 1),
    "layer 0: declares more": struct.pack("<8i", 7767517, 1, 1, 16, 0, 0, -23300, 2**31 - 1),
}


@pytest.mark.parametrize("message", GRAPHS)
def test_a_graph_that_declares_too_much_is_refused(tmp_path, message):
    assert_refused(written(tmp_path / "a.param", GRAPHS[message]), message)


def test_a_huge_graph_is_not_read(model):
    with model.open("ab") as file:
        file.truncate(Limit.GRAPH_BYTES.most + 1)
    assert_refused(model, "bytes of graph")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("MemoryData m 0 1 y 0=1000000 1=1000000", "1,000,000,000,000 weights to draw"),
        ("Input y 0 1 y 0=1000000 1=1000000", "elements in a declared shape"),
        ("Spectrogram s 1 1 x y 0=2000000000", "along an axis"),
        ("Pooling p 1 1 x y 0=1 1=2 3=2000000000", "along an axis"),
        pytest.param(f'Reshape r 1 1 x y 6="{"neg(" * 1000}0w"', "1,001 terms", id="expression"),
    ],
)
def test_a_layer_that_declares_too_much_is_refused(tmp_path, line, message):
    assert_refused(write_model(tmp_path, "Input x 0 1 x", line), message, seed=0)


def test_an_expression_at_the_limit_is_evaluated(tmp_path):
    line = f'Reshape r 1 1 x y 6="{"abs(" * 999}0w{")" * 999}"'
    assert jaxnn.load(write_model(tmp_path, "Input x 0 1 x", line))(normal(4)).shape == (4,)


def test_a_net_deeper_than_pythons_stack_is_loaded_cut_traced_and_saved(tmp_path):
    depth, x = 1100, normal(1, 2)
    model, blobs = Model(), [T(x) for _ in range(depth + 1)]
    for index in range(depth):
        model.add("NEG", [blobs[index]], [blobs[index + 1]])
    net = jaxnn.load(model.write(tmp_path / "a.tflite"))
    for name in ("b.tflite", "b.param", "b.param.bin"):
        jaxnn.save(net.cut(net.outputs), tmp_path / name)
        net = jaxnn.load(tmp_path / name)
    assert jax.eval_shape(net, x[0]).shape == (2,)


def test_a_sparse_tensor_cannot_declare_gigabytes(tmp_path):
    model = with_sparse_kernel()
    model.graph.tensors[0].shape = [2, 2**29]
    assert_refused(model.write(tmp_path / "a.tflite"), "numbers to unpack")


def test_an_input_cannot_declare_terabytes(tmp_path):
    model = classifier("float32")
    model.graph.tensors[0].shape = [1, 2**20, 2**20, 3]
    assert_refused(model.write(tmp_path / "a.tflite"), "elements in a declared shape")


def test_a_shape_that_the_format_cannot_hold_is_not_saved(tmp_path):
    model = Model().add("TILE", [T(normal(4)), const([2**31 - 1])], [T(normal(1))])
    net = jaxnn.load(path := model.write(tmp_path / "a.tflite"))
    with pytest.raises(jaxnn.Error, match="elements in a declared shape"):
        jaxnn.save(net, path)


@pytest.mark.parametrize("shared", ["tensor", "buffer"])
def test_shared_weights_cannot_multiply_to_gigabytes(tmp_path, shared):
    model, x, big = Model(), T(normal(1)), T(np.zeros(MEGABYTE, np.int8), 1.0, stored=True)
    for _ in range(600):
        model.add("ADD", [x, big], [x := T(normal(1))], "Add")
    if shared == "buffer":
        for operator in model.graph.operators:
            operator.inputs[1] = len(model.graph.tensors)
            model.graph.tensors.append(model.graph.tensors[model.indices[big]])
    assert_refused(model.write(tmp_path / "a.tflite"), "numbers to unpack")


def test_tensors_cannot_all_point_to_one_long_name(tmp_path, monkeypatch):
    monkeypatch.setattr(
        flatbuffers.Builder, "CreateString", _shared(flatbuffers.Builder.CreateString)
    )
    model = classifier("float32")
    model.graph.tensors += [schema.TensorT(name="n" * 100_000)] * 1000
    assert_refused(model.write(tmp_path / "a.tflite"), "numbers to unpack")


def _shared(create):
    offsets = {}
    return lambda builder, s: offsets.get(s) or offsets.setdefault(s, create(builder, s))


BOMB = bytes(32 * MEGABYTE)


def test_a_zip_bomb_is_not_unpacked(tmp_path):
    bomb, path = zipped("a.tflite", BOMB), tmp_path / "a.task"
    assert_refused(written(path, bomb), "bytes to unzip")
    assert_refused(written(path, zipped("inner.task", bomb)), "bytes to unzip")
    understated = bomb.replace(struct.pack("<I", len(BOMB)), struct.pack("<I", 100))
    assert_refused(written(path, understated), "damaged zip")
    assert_refused(written(path, zipped("a.tflite", b"", zipfile.ZIP_BZIP2)), "nor deflated")
    labelled = with_labels(packed(classifier("float32").model), BOMB, zipfile.ZIP_DEFLATED)
    assert_refused(written(tmp_path / "a.tflite", labelled), "bytes to unzip")


def test_yaml_aliases_are_not_expanded(model):
    rows = ["a0: &a0 {x: 1}"]
    rows += [f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}" for n in range(40)]
    document = model.with_name("metadata.yaml")
    document.write_text("\n".join([*rows, "imgsz: [8, 8]", "names: [cat, no]"]))
    assert jaxnn.load(model).metadata["labels"] == ("cat", "no")
    document.write_text("\n".join([*rows, "imgsz: [8, 8]", "names: [*a40]"]))
    with pytest.warns(UserWarning, match="not a list of labels"):
        assert jaxnn.load(model).metadata == {}


@pytest.mark.parametrize("name", ["metadata.yaml", "labels.txt"])
def test_a_huge_file_beside_a_model_is_ignored(model, name):
    with model.with_name(name).open("wb") as file:
        file.truncate(2**25)
    with pytest.warns(UserWarning, match="is ignored: .*the limit is"):
        assert jaxnn.load(model).metadata == {}


def test_the_documented_limits_are_the_real_ones():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8")
    assert [limit for limit in Limit if f"| {limit.most:,} | {limit.unit} |" not in page] == []
