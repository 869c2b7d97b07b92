"""What a GPU would be given. These tests lower programs for CUDA, and need no GPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxnn
from jaxnn.files import read_graph
from jaxnn.layers import cpu
from jaxnn.training import devices
from tests import corpus, onnx_models
from tests.oracle import all_cases, needs_data, normal

QUICK = "mtcnn_pnet", "dtln_2", "kws_dscnn_int8", "mnist_lstm_f32", "onnx/mnist_cntk"
MODELS = [*corpus.MANIFEST, *(f"onnx/{name}" for name in onnx_models.MANIFEST)]


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert not cpu.in_use()
    assert cpu.compiler_options() == cpu.training_options() == {}
    with cpu.disabled():  # It keeps these traces apart from those of other tests.
        yield


@pytest.fixture(autouse=True)
def _with_locations():
    before = jax.config.jax_traceback_in_locations_limit
    jax.config.update("jax_traceback_in_locations_limit", 1)
    yield
    jax.config.update("jax_traceback_in_locations_limit", before)


def for_cuda(function, *arguments):
    return jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments).mlir_module()


def faults(text):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    found = set(re.findall(r"jaxnn/layers/cpu/(?!__init__)\w+", text))
    for line in products:
        operands = re.search(r": \((tensor.*)\) ->", line)[1]
        if "f32>" in operands and line.count("HIGHEST") < 2:
            found.add("TF32")
        if line.startswith("stablehlo.convolution") and re.search(r"i(16|32|64)>", operands):
            found.add("wide integers, which cuDNN does not convolve")
    return found


def test_the_faults_are_noticed(net):
    x = normal(3, 8, 8)
    assert faults(for_cuda(jnp.matmul, x, x)) == {"TF32"}
    assert "jaxnn/layers/cpu/primitive" in faults(jax.jit(net).lower(x).as_text(debug_info=True))


def with_gradient(net, feeds):
    """The outputs, and the gradient by the weights and the inputs."""
    structure, trained, rest = nnx.split(net, nnx.Param, ...)

    def loss(trained, reals):
        ys = nnx.merge(structure, trained, rest, copy=True)(feeds | reals).values()
        return sum(jnp.square(y.astype(float)).sum() for y in ys), list(ys)

    reals = {name: x for name, x in feeds.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    return jax.grad(loss, (0, 1), has_aux=True)(trained, reals)


def opened(name):
    """A graph that has no weights gets only their shapes."""
    if name.startswith("onnx/"):
        net = jaxnn.load(corpus.FOLDER / f"{name}.onnx")
        return net, dict(zip(net.inputs, onnx_models.corpus_inputs(name.removeprefix("onnx/"))))
    if name in corpus.names("tflite"):
        return (net := corpus.load(name)), dict(zip(net.inputs, corpus.tflite_inputs(name)))
    if name in corpus.names("ncnn"):
        return corpus.load(name), corpus.feeds(name)
    graph = read_graph(corpus.path(name))
    shapes = {node.name: list(node.op.weights()) for node in graph.nodes}

    def zeros():
        weights = {k: {w.name: jnp.zeros(w.shape) for w in own} for k, own in shapes.items() if own}
        return jaxnn.Net(graph, weights)

    return jax.eval_shape(zeros), corpus.feeds(name)


@needs_data
@pytest.mark.filterwarnings("ignore:.* is ignored, as in ncnn")
@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("name", MODELS if all_cases else QUICK)
def test_a_real_model_and_its_gradient_lower_in_full_precision(name):
    net, feeds = opened(name)
    known = {
        key: x for key, x in feeds.items() if key in net.graph.deciding and x.dtype.kind == "i"
    }
    feeds = {key: x for key, x in feeds.items() if key not in known}
    assert not faults(for_cuda(lambda net, feeds: with_gradient(net, feeds | known), net, feeds))
    if name not in corpus.names("ncnn-graph"):
        run = net.compile()
        assert not faults(for_cuda(lambda feeds: run(feeds | known), feeds))


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("suffix", [".param", ".tflite", ".onnx"])
def test_a_batch_lowers_in_full_precision(net, tmp_path, suffix):
    jaxnn.save(net, path := tmp_path / f"saved{suffix}")
    net = jaxnn.load(path)
    batch = jax.ShapeDtypeStruct((2048, *net.input_shapes[0]), np.float32)
    assert not faults(text := for_cuda(net.compile(batched=True), batch))
    assert "stablehlo.while" not in text  # A CPU goes through a batch in chunks.


@pytest.mark.usefixtures("_as_on_a_gpu", "_quick_compiles")
def test_the_training_step_lowers_in_full_precision(net, monkeypatch):
    batch, texts, jit = normal(4, 3, 8, 8), [], jax.jit

    class Recorded:
        """Each program of `fit` is lowered for CUDA too, before it runs."""

        def __init__(self, function, **options):
            assert not options.get("compiler_options")
            self.jitted = jit(function, **options)

        def __call__(self, *arguments):
            texts.append(
                jax.export.export(self.jitted, platforms=["cuda"])(*arguments).mlir_module()
            )
            return self.jitted(*arguments)

        def __getattr__(self, name):
            return getattr(self.jitted, name)

    (net := net.with_lora(rank=2)).train()
    monkeypatch.setattr(
        devices, "jit", lambda f, options, **rest: Recorded(f, compiler_options=options, **rest)
    )
    jaxnn.fit(net, [batch], lambda net, x: jax.vmap(net)(x)[:, 0].mean(), progress=False)
    assert not faults("".join(texts))
