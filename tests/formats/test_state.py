"""TFLite models that keep state between calls."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax.test_util import check_grads

import jaxnn
from tests.litert import Model, T, assert_same_outputs, const, stream_litert
from tests.ops.tflite_cases import draw, rare
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("_quick_compiles")

STATEFUL = [
    *(
        (kind, dtype)
        for kind in ("READ_VARIABLE", "SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM")
        for dtype in ("float32", "int8")
    ),
    *((kind, "float32") for kind in ("RNN", "LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM")),
]


def frames_for(model, count=7):
    rng = np.random.default_rng(0)
    return [
        np.stack([rng.permutation(x.ravel()).reshape(x.shape) for _ in range(count)])
        for x in model.feeds
    ]


def scan(net, *frames):
    return jax.lax.scan(net.step, net.initial_state(), frames if frames[1:] else frames[0])[1]


@pytest.fixture
def stream(tmp_path):
    return draw("READ_VARIABLE", "float32", 0).write(tmp_path / "stream.tflite")


@pytest.mark.parametrize(("kind", "dtype"), STATEFUL)
def test_a_scan_of_steps_is_one_interpreter_called_in_turn(kind, dtype, tmp_path):
    model = draw(kind, dtype, 0)
    net, frames = jaxnn.load(path := model.write(tmp_path / "a.tflite")), frames_for(model)
    actual = scan(net, *frames)
    assert_same_outputs(actual, stream_litert(path.read_bytes(), *frames))
    jaxnn.save(net, path)
    assert_same_outputs(actual, stream_litert(path.read_bytes(), *frames))


def test_a_call_starts_afresh_and_gradients_go_through_time(stream):
    net, xs = jaxnn.load(stream), normal(6, 1, 1, 2)
    assert_close(net(xs[0]), scan(net, xs)[0])
    reach = abs(jax.grad(lambda xs: scan(net, xs)[-1].sum())(xs)).sum((1, 2, 3))
    assert (reach > 0).tolist() == [False, False, True, True, True, True]
    structure, variables = nnx.split(net)
    check_grads(lambda v: scan(nnx.merge(structure, v), xs), [variables], 1, ["rev"], eps=0.1)


def test_vmap_runs_several_streams_and_a_cut_keeps_its_state(stream):
    net, xs = jaxnn.load(stream), normal(2, 5, 1, 1, 2)
    expected = [stream_litert(stream.read_bytes(), x)[0] for x in xs]
    assert_close(jax.vmap(lambda x: scan(net, x))(xs), expected)
    jaxnn.save(net.cut(net.outputs), stream)
    assert_close(stream_litert(stream.read_bytes(), xs[0])[0], expected[0])


def test_a_variable_is_assigned_within_a_branch(tmp_path):
    model, x, total = Model(), T(normal(2)), T(normal(2))
    init, adding, idle = Model(model), Model(model), Model(model)
    init.add("ASSIGN_VARIABLE", [rare.handle(init, "sum"), const([1, 2], "float32")], [])
    passed, a, b = T(np.int32(0), type="RESOURCE"), T(normal(2)), T(normal(2))
    adding.add("READ_VARIABLE", [passed], [a]).add("ADD", [a, x], [b], "Add")
    adding.add("ASSIGN_VARIABLE", [passed, b], []).ends([passed, x], [b])
    idle.add("NEG", [x], [b]).ends([passed, x], [b])
    model.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=init.number)
    inputs = [T(np.array([True])), variable := rare.handle(model, "sum"), x]
    model.add(
        "IF", inputs, [b], "If", thenSubgraphIndex=adding.number, elseSubgraphIndex=idle.number
    )
    model.add("READ_VARIABLE", [variable], [total]).ends(outputs=[b, total])
    net, frames = (
        jaxnn.load(path := model.write(tmp_path / "a.tflite")),
        (normal(6, 1) > 0, normal(6, 2)),
    )
    expected = stream_litert(path.read_bytes(), *frames)
    assert_same_outputs(scan(net, *frames), expected)
    jaxnn.save(net, path)
    np.testing.assert_array_equal(stream_litert(path.read_bytes(), *frames), expected)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({}, "lacks the variable 'past'"),
        ({"past": np.zeros((1, 3, 2)), "other": 0}, "no variable 'other', only 'past'"),
        ({"past": np.zeros((3, 2))}, r"'past' must be float32 \(1, 3, 2\), not float64 \(3, 2\)"),
        ({"past": None}, "'past' must be"),
        (np.zeros(3), "must be a dict"),
    ],
)
def test_a_wrong_state_names_the_variable(stream, state, message):
    with pytest.raises(jaxnn.Error, match=message):
        jaxnn.load(stream).step(state, normal(1, 1, 2))


def test_a_net_without_state_steps_as_it_is_called(net):
    state, y = net.step(net.initial_state(), x := normal(3, 8, 8))
    assert state == {}
    assert_close(y, net(x))


def test_the_commands_feed_a_stream_frame_by_frame(stream, jaxnn_command, tmp_path):
    np.save(tmp_path / "x.npy", xs := normal(9, 1, 1, 2))
    assert "9 frames" in jaxnn_command("run", stream, "x.npy").err
    saved = np.load(tmp_path / "jaxnn-output" / "x.out.npz")["arr_0"]
    assert_close(saved, stream_litert(stream.read_bytes(), xs)[0])
    result = jaxnn_command("verify", stream, "x.npy")
    assert not result.failed
    assert "all 9 frames" in result.out
