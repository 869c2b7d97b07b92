"""Kernels of four bits, in TFLite and ONNX."""

import re
import shlex

import jax
import numpy as np
import pytest
from flax import nnx

import jaxnn
from jaxnn.cli.quantize import short_name
from jaxnn.core import calling
from jaxnn.quantization import int4
from tests.litert import OpResolverType, run_litert
from tests.oracle import normal

pytestmark = pytest.mark.usefixtures("_quick_compiles")
# Like pixels, neighbours are alike and have a mean, which is what compensation draws on.
XS = normal(40, 1, 1, 1, 4) + normal(40, 1, 6, 6, 4, seed=1) / 4 + 1


class Small(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.stem = nnx.Conv(4, 8, (1, 1), rngs=rngs)
        self.wide = nnx.Conv(8, 32, (3, 3), 2, feature_group_count=2, rngs=rngs)
        self.head = nnx.Linear(32, 15, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.relu(self.wide(nnx.relu(self.stem(x)))).mean((1, 2)))


@pytest.fixture(scope="module", params=["tflite", "onnx"])
def nets(request):
    net = jaxnn.from_jax(Small(), XS[0], format=request.param, check=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int4, "_MOST_DRAWS", 64)
        yield net, jaxnn.quantize(net, iter(XS[:32]), scheme="int4", method="minmax")


def storages(net):
    return [layer.storage for layer in net.summary().layers if layer.storage]


def error(net, reference):
    ours, theirs = (np.stack([each(x) for x in XS[32:]]) for each in (net, reference))
    return np.sqrt(np.mean((ours - theirs) ** 2))


def test_large_kernels_get_four_bits_and_the_runtime_agrees(nets, tmp_path):
    net, small = nets
    jaxnn.save(small, path := tmp_path / f"a.{net.graph.dialect}")
    loaded = jaxnn.load(path)
    assert storages(loaded) == ["int8", "int4", "int4"]
    assert jaxnn.verify(path, XS[0]).passed
    np.testing.assert_array_equal(loaded(XS[0]), small(XS[0]))
    if path.suffix == ".tflite":
        (fast,) = run_litert(path.read_bytes(), [XS[0]], OpResolverType.AUTO)
        step = loaded.graph.nodes[-1].op.ins[0].scale  # XNNPACK rounds in its own way.
        assert np.rint(abs(fast - small(XS[0])) / step).max() <= 1


def test_compensation_loses_less_than_rounding_to_the_nearest(nets):
    net, small = nets
    nearest = nnx.clone(small)
    nnx.update(nearest, nnx.state(net, nnx.Param))
    assert error(small, net) < error(nearest, net) / 2


def test_a_file_trains_and_saves_and_a_checkpoint_without_scales_resumes(nets, tmp_path):
    net, small = nets
    jaxnn.save(small, path := tmp_path / f"a.{net.graph.dialect}")
    batches = [(XS[:8], jax.vmap(net)(XS[:8]) + 1)] * 4

    def loss(model, batch):
        return ((jax.vmap(model)(batch[0]) - batch[1]) ** 2).mean()

    for epochs, trainable in enumerate([nnx.Param, (nnx.Param, jaxnn.int8.ActivationScale)], 1):
        options = {"trainable": trainable, "checkpoints": tmp_path / "run", "progress": False}
        tuned, optimizer = jaxnn.load(path), jaxnn.relative_adam(0.1)
        losses = jaxnn.fit(tuned, batches, loss, optimizer, epochs=epochs, **options).losses
    assert len(losses) == 8
    assert losses[-1] < losses[0]
    jaxnn.save(tuned, path)
    assert storages(jaxnn.load(path)) == storages(small)
    assert jaxnn.verify(path, XS[0]).passed
    np.testing.assert_array_equal(jaxnn.load(path)(XS[0]), tuned(XS[0]))


def test_the_losses_count_the_rounding_of_the_weights(nets):
    net, small = nets
    worst = jaxnn.int8.layer_losses(small, XS[32:34], reference=net)[0]
    assert worst.layer in ("wide", "head")
    assert worst.own_error > 0.01
    with pytest.raises(jaxnn.Error, match="other weights"):
        jaxnn.int8.layer_losses(small, XS[:1], reference=net.replace_head(2))


def test_the_command_keeps_a_layer_in_float_and_gives_the_sizes(nets, jaxnn_command, tmp_path):
    a, b = (tmp_path / f"{name}.{nets[0].graph.dialect}" for name in "ab")
    jaxnn.save(nets[0], a)
    assert "give some images" in jaxnn_command("quantize", a, "-o", b, "--scheme", "int4").err
    np.save(tmp_path / "x.npy", XS[0])
    head = [layer.name for layer in jaxnn.load(a).summary().layers if layer.storage][-1]
    options = "--scheme", "int4", "--keep-float", head, "--method", "minmax"
    out = jaxnn_command("quantize", a, "x.npy", "-o", b, *options).out
    assert storages(jaxnn.load(b)) == ["int8", "int4", "fp32"]
    assert re.search(rf"{b.stat().st_size:,} bytes, \d+% of the {a.stat().st_size:,} before", out)


def test_bad_requests_are_refused(nets, net):
    with pytest.raises(jaxnn.Error, match="only the scheme 'int8'"):
        jaxnn.quantize(net, normal(1, 3, 8, 8), scheme="int4")
    for samples, message in [(None, "needs samples"), (XS[:1] * np.nan, "not finite")]:
        with pytest.raises(jaxnn.Error, match=message):
            jaxnn.quantize(nets[0], samples, scheme="int4")


def test_a_long_name_is_shown_as_a_pattern_of_that_layer_alone():
    parts = ["model/block[1]/conv/BiasAdd", "model/other/Conv2D", "it's\n" * 9, "model/conv/bias"]
    layers = [";".join(parts), ";".join(parts) + "1", ";".join(parts[::-1]), "a\x1b", "x" * 70]
    for layer in layers:
        (shown,) = shlex.split(shlex.quote(short_name(layer, layers)))
        assert calling.matching([shown], layers) == {layer}
        assert shown.isprintable()
        assert len(shown) <= 60 or ";" not in layer
