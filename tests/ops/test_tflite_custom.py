"""TFLite operators that jaxnn does not know."""

import jax
import numpy as np
import pytest
from flatbuffers import flexbuffers

import jaxnn
from jaxnn.ops.custom import DEFINITIONS
from tests.litert import Model, T, const, run_litert, schema, unpacked
from tests.oracle import assert_close, normal

X, OPTIONS = normal(1, 4), bytes(flexbuffers.Dumps({"gain": 3.0}))


@pytest.fixture
def path(tmp_path):
    a, b, c, d = (T(normal(1, 4)) for _ in range(4))
    model = (
        Model()
        .add("NEG", [T(X)], [a])
        .add("Gain", [a, const([1, 2, 3, 4], "float32")], [b], OPTIONS)
    )
    model.add("FlexErf", [b], [c], b"\x03Erf").add("ABS", [c], [d])
    model.add("RANDOM_UNIFORM", [const([2])], [noise := T(normal(2))], "Random", seed=7, seed2=9)
    return model.ends(outputs=[d, noise]).write(tmp_path / "a.tflite")


def test_it_loads_and_is_inspected_and_running_lists_them_all(path, jaxnn_command):
    listing = "'Gain', 'FlexErf': unknown layer type.*'RANDOM_UNIFORM': it draws random numbers"
    with pytest.raises(jaxnn.Error, match=listing):
        jaxnn.load(path)(X)
    assert [layer.output_shapes for layer in jaxnn.summarize(path).layers[:4]] == [((1, 4),)] * 4
    assert "FlexErf) cannot run" in jaxnn_command("inspect", path).out


def test_it_is_saved_with_its_options_and_cut_around_them(path):
    net = jaxnn.load(path)
    jaxnn.save(net, path)
    model = unpacked(path.read_bytes())
    operators = model.subgraphs[0].operators
    assert [model.operatorCodes[op.opcodeIndex].customCode for op in operators[1:3]] == [
        b"Gain",
        b"FlexErf",
    ]
    assert [bytes(op.customOptions) for op in operators[1:3]] == [OPTIONS, b"\x03Erf"]
    assert vars(operators[4].builtinOptions) == {"seed": 7, "seed2": 9}
    blobs = [layer.outputs[0] for layer in net.summary().layers]
    for part, expected in (net.cut(blobs[0]), -X), (net.cut(blobs[3], blobs[2]), abs(X)):
        jaxnn.save(part, path)
        assert_close(run_litert(path.read_bytes(), [X])[0], expected)


def test_a_registered_one_runs_with_its_options_and_has_gradients(path, monkeypatch):
    monkeypatch.setitem(DEFINITIONS, "Gain", None)
    jaxnn.register_layer("Gain")(lambda x, offset, params: x * params["gain"] + offset)
    net = jaxnn.load(path)
    net = net.cut(net.summary().layers[1].outputs)
    assert_close(net(X), -3 * X + [1, 2, 3, 4])
    assert_close(jax.grad(lambda x: net(x).sum())(X), np.full((1, 4), -3))


def test_strings_are_carried_from_file_to_file(tmp_path):
    words = T(
        np.frombuffer(np.int32([1, 12, 14]).tobytes() + b"hi", np.uint8), stored=True, type="STRING"
    )
    model = Model().add(
        "GATHER", [words, T(np.int32([0, 0]))], [T(np.zeros(2), type="STRING")], "Gather"
    )
    model.graph.tensors[0].shape = [1]
    net = jaxnn.load(path := model.write(tmp_path / "a.tflite"))
    with pytest.raises(jaxnn.Error, match="'GATHER': it works on tensors of the type string"):
        net(*model.feeds)
    jaxnn.save(net, path)
    assert run_litert(path.read_bytes(), model.feeds)[0].tolist() == [b"hi", b"hi"]


def test_a_file_compiled_for_an_accelerator_loads_and_keeps_its_plan_or_is_not_saved(tmp_path):
    x, scratch = T(np.int8([1])), T(np.zeros(64, np.uint8))
    model = Model().add("ethos-u", [scratch, x], [T(np.int8([1]))]).ends([x])
    model.model.metadata = [schema.MetadataT("OfflineMemoryAllocation", len(model.model.buffers))]
    model.model.buffers.append(schema.BufferT(np.ones(16, np.uint8)))
    net = jaxnn.load(path := model.write(tmp_path / "a.tflite"))
    assert len(net.inputs) == 1
    with pytest.raises(jaxnn.Error, match="would lose the plan of memory"):
        jaxnn.save(net, path)
