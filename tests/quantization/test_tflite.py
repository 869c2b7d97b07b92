"""Making int8 TFLite files."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnn
from tests.litert import OpResolverType, assert_same_outputs, open_litert, run_litert, stream_litert
from tests.ops.tflite_cases import draw
from tests.oracle import normal

pytestmark = pytest.mark.usefixtures("_quick_compiles")
XS = normal(16, 1, 8, 8, 3)


class Small(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.stem, self.deep = (
            nnx.Conv(3, 8, (3, 3), rngs=rngs),
            nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs),
        )
        self.head = nnx.Linear(24, 5, bias_init=nnx.initializers.normal(1), rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.stem(x)), (2, 2), (2, 2))
        x = jnp.concatenate([x + self.deep(x), nnx.sigmoid(x), x], -1)
        return nnx.softmax(self.head(x.mean((1, 2))))


@pytest.fixture(scope="module")
def net():
    return jaxnn.from_jax(Small(), XS[0], format="tflite", check=False)


@pytest.fixture(scope="module")
def int8(net):
    return jaxnn.quantize(net, XS)


def saved(net, tmp_path):
    jaxnn.save(net, path := tmp_path / "int8.tflite")
    return path.read_bytes()


def error(net, reference):
    ours, theirs = (jax.vmap(each.without_softmax())(XS) for each in (net, reference))
    return float(np.sqrt(np.mean((ours - theirs) ** 2)) / theirs.std())


def test_full_int8_has_float_ends_and_litert_s_integers(net, int8, tmp_path):
    data = saved(int8, tmp_path)
    assert (int8.inputs, int8.outputs) == (net.inputs, net.outputs)
    floats = [t for t in open_litert(data).get_tensor_details() if t["dtype"] == np.float32]
    assert len(floats) == 2
    for x in XS[:3]:
        np.testing.assert_array_equal(int8(x), run_litert(data, [x])[0])
    assert error(int8, net) < 0.03
    # XNNPACK has no int8 softmax, and takes all the rest as one piece.
    operators = open_litert(
        saved(int8.without_softmax(), tmp_path), OpResolverType.AUTO
    )._get_ops_details()
    assert [op["op_name"] for op in operators].count("DELEGATE") == 1


@pytest.mark.parametrize("io_type", ["int8", "uint8"])
def test_inputs_and_outputs_can_be_integers(net, io_type, tmp_path):
    int8 = jaxnn.quantize(net, XS, method="minmax", io_type=io_type)
    interpreter = open_litert(data := saved(int8, tmp_path))
    (first,), (last,) = interpreter.get_input_details(), interpreter.get_output_details()
    assert first["dtype"] == last["dtype"] == np.dtype(io_type)
    x = np.rint(XS[0] / first["quantization"][0] + first["quantization"][1]).astype(io_type)
    assert_same_outputs(int8(x), expected := run_litert(data, [x]))
    real = (np.float32(expected[0]) - last["quantization"][1]) * last["quantization"][0]
    assert abs(real - net(XS[0])).max() < 0.03


@pytest.mark.parametrize("scheme", ["dynamic", "weights"])
def test_the_other_schemes_need_no_samples(net, scheme, tmp_path):
    small = jaxnn.quantize(net, scheme=scheme)
    assert_same_outputs(small(XS[0]), run_litert(saved(small, tmp_path), [XS[0]]))
    assert {layer.storage for layer in small.summary().layers} == {"int8", None}
    assert 0 < error(small, net) < 0.02


def test_the_layer_that_loses_most_can_stay_in_float(net, int8, tmp_path):
    losses = jaxnn.int8.layer_losses(int8, XS[:4])
    assert {"stem", "deep", "head"} <= {loss.layer for loss in losses}
    mixed = jaxnn.quantize(net, XS, method="minmax", keep_float=["stem", "head"])
    storages = {layer.name: layer.storage for layer in mixed.summary().layers}
    assert [storages[name] for name in ("stem", "deep", "head")] == ["fp32", "int8", "fp32"]
    assert_same_outputs(mixed(XS[0]), run_litert(saved(mixed, tmp_path), [XS[0]]))


def test_distilling_wins_back_what_the_weights_lost(net, int8, tmp_path):
    harmed = nnx.clone(int8)
    harmed.weights["head"]["weight"][...] *= 0.9
    tuned = jaxnn.int8.distill(harmed, net, XS, steps=30, batch_size=2, rate=1e-2, progress=False)
    assert error(tuned, net) < error(harmed, net) / 2
    np.testing.assert_array_equal(tuned(XS[0]), run_litert(saved(tuned, tmp_path), [XS[0]])[0])


def test_a_model_of_tokens_is_measured_and_distilled_on_real_logits():
    table, kernel, tokens = (
        jnp.asarray(normal(9, 6)),
        normal(6, 4),
        np.arange(24, dtype=np.int32).reshape(8, 1, 3) % 9,
    )
    net = jaxnn.from_jax(
        lambda ids: jax.nn.softmax(table[ids] @ kernel), tokens[0], format="tflite", check=False
    )
    int8 = jaxnn.quantize(net, tokens, method="minmax")
    assert 0 < jaxnn.int8.layer_losses(int8, tokens[:2])[0].output_error < 0.05
    tuned = jaxnn.int8.distill(int8, net, tokens, steps=2, batch_size=2, progress=False)
    assert abs(tuned(tokens[0]) - net(tokens[0])).max() < 0.05


def test_a_streaming_model_is_calibrated_with_its_state(tmp_path):
    net = jaxnn.load(path := draw("READ_VARIABLE", "float32", 0).write(tmp_path / "a.tflite"))
    frames = np.full((12, 1, 1, 2), 9, np.float32)  # Alone, each would give a smaller output.
    (expected,) = stream_litert(path.read_bytes(), frames)
    (actual,) = stream_litert(saved(jaxnn.quantize(net, frames, method="minmax"), tmp_path), frames)
    assert abs(actual - expected).max() < 0.02 * abs(expected).max()


@pytest.mark.parametrize("format", ["ncnn", "tflite"])
def test_the_default_clips_only_the_outliers_that_do_not_matter(format):
    """One channel is 40 times as wide as the others, but the next layer ignores it."""
    first, second = np.eye(8, dtype=np.float32), normal(8, 8) / 3
    first[0, 0] = 40

    def function(x):
        return (
            jnp.maximum(x @ first, 0) @ np.vstack([second[:1] * 0, second[1:]])
            + jnp.tanh(x) @ second
        )

    xs = normal(64, 1, 8) ** 3
    net = jaxnn.from_jax(function, xs[0], format=format, check=False)
    errors = {
        method: float(
            np.mean((jax.vmap(jaxnn.quantize(net, xs, method=method))(xs) - jax.vmap(net)(xs)) ** 2)
        )
        for method in ("auto", "minmax", "kl")
    }
    assert errors.pop("auto") < 0.5 * min(errors.values())


def test_the_command_writes_a_file_that_verifies(net, jaxnn_command, tmp_path):
    jaxnn.save(net, tmp_path / "a.tflite")
    for index, x in enumerate(XS[:2]):
        np.save(tmp_path / f"{index}.npy", x)
    result = jaxnn_command(
        "quantize", "a.tflite", "0.npy", "1.npy", "-o", "b.tflite", "--method", "minmax"
    )
    assert "output error" in result.out
    assert jaxnn.verify(tmp_path / "b.tflite").passed
    assert (
        "3 of" in jaxnn_command("quantize", "a.tflite", "-o", "c.tflite", "--scheme", "dynamic").out
    )
    assert (
        "must end in .tflite" in jaxnn_command("quantize", "a.tflite", "0.npy", "-o", "b.param").err
    )
    assert (
        "ncnn only"
        in jaxnn_command("quantize", "a.tflite", "0.npy", "-o", "d.tflite", "--save-table", "t").err
    )


def test_scales_train_only_when_asked_and_stay_tied(net, tmp_path):
    clipped = jaxnn.quantize(net, XS * 0.4, method="minmax", keep_float="stem")
    before, logits, teacher = clipped.merged(), clipped.without_softmax(), net.without_softmax()
    batches, scales = [(XS, jax.vmap(teacher)(XS))] * 60, jaxnn.int8.ActivationScale

    def loss(model, batch):
        return jnp.mean((jax.vmap(model)(batch[0]) - batch[1]) ** 2)

    options = {"trainable": scales, "frozen": logits.select("deep"), "progress": False}
    jaxnn.fit(logits, batches, loss, jaxnn.relative_adam(1e-2), **options)
    nnx.update(clipped, nnx.state(logits))
    assert not nnx.state(before, scales)
    assert error(clipped, net) < error(before, net) * 0.7

    data = saved(clipped, tmp_path)
    for each in (clipped, clipped.compile(), jaxnn.load(tmp_path / "int8.tflite")):
        np.testing.assert_array_equal(each(XS[0]), run_litert(data, [XS[0]])[0])
    traced = jax.jit(lambda model, x: model.merged()(x))(clipped, XS[0])
    assert abs(traced - clipped(XS[0])).max() < 0.02
    old, new = before.graph, clipped.merged().graph
    changed = {n.name for n in old.nodes if n.op.out.scales != new.tensor(n.outputs[0]).scales}
    assert "head" in changed
    assert "deep" not in changed
    for node in new.nodes:
        if node.op.kind in ("CONCATENATION", "MAX_POOL_2D"):
            assert all(t.encodes_like(node.op.out) for t in node.op.computed)
    open_litert(data, OpResolverType.AUTO)
