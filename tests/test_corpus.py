"""Real models, against ncnn."""

import gc

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxnn
from jaxnn.core.execution import infer_shapes
from jaxnn.formats.ncnn import NCNN
from jaxnn.passes.cut import before_selection
from tests import corpus
from tests.oracle import all_cases, assert_close, needs_data, normal, run_ncnn

pytestmark = needs_data

FIXED_SIZE = {"mtcnn_onet", "landmark106", "silero_vad", "dtln_1", "dtln_2"}
"""Their graphs allow one size of input."""
MODELS = corpus.names("ncnn")
RUNNABLE = [name for name in MODELS if corpus.MANIFEST[name]["runs_in_reference"]]
GRAPHS = corpus.names("ncnn-graph")


@pytest.mark.parametrize("name", RUNNABLE)
@pytest.mark.usefixtures("_quick_compiles")
def test_a_model_agrees_with_ncnn_at_two_sizes(name):
    net = corpus.load(name)
    net = net.cut(before_selection(net.graph))
    runs = [(net, 0), (net.compile(), 0 if name in FIXED_SIZE else 32)]
    for run, grow in runs if all_cases else [runs[RUNNABLE.index(name) % 2]]:
        feeds = corpus.feeds(name, grow)
        # With packing, ncnn's int8 depthwise kernel divides by its scales to 12 bits only.
        options = {"use_packing_layout": not net.graph.is_quantized}
        theirs = run_ncnn(corpus.path(name), feeds, net.outputs, **options)
        for actual, expected in zip(run(feeds).values(), theirs):
            assert_close(actual, expected)


@pytest.mark.parametrize("name", MODELS)
def test_an_untouched_model_is_saved_with_the_same_weights_and_layers(name, tmp_path):
    net, path = corpus.load(name), tmp_path / corpus.path(name).name
    jaxnn.save(net, path)
    original = corpus.FOLDER / corpus.MANIFEST[name]["files"][1]
    assert (tmp_path / "model.bin").read_bytes() == original.read_bytes()
    assert jaxnn.load(path).graph.nodes == net.graph.nodes


def test_squeezenet_has_ncnns_top_five_and_trains(tmp_path):
    name = "squeezenet_v1_1"
    net, x = corpus.load(name), corpus.photo(name, (227, 227), "cat.jpg")
    (expected,) = run_ncnn(corpus.path(name), {"data": x}, ["prob"])
    assert np.argsort(-net(x))[:5].tolist() == np.argsort(-expected)[:5].tolist()
    assert "cat" in net.metadata["labels"][int(net(x).argmax())]

    optimizer = nnx.Optimizer(net, optax.adam(1e-4), wrt=nnx.Param)

    @nnx.jit
    def step(net, optimizer):
        logits = lambda m: m.extract({"data": x}, "pool10")["pool10"]  # noqa: E731
        optimizer.update(net, nnx.grad(lambda m: -jax.nn.log_softmax(logits(m))[7])(net))

    for _ in range(5):
        step(net, optimizer)
    assert net(x)[7] > 100 * expected[7]
    jaxnn.save(net, tmp_path / "tuned.param", storage="fp32")
    assert_close(net(x), *run_ncnn(tmp_path / "tuned.param", {"data": x}, ["prob"]))


@pytest.mark.usefixtures("_quick_compiles")
def test_yolox_agrees_with_ncnn_after_its_custom_layer(tmp_path):
    net, feeds = corpus.load("yolox_nano"), corpus.feeds("yolox_nano")
    (focused,) = next(node.outputs for node in net.graph.nodes if node.op.kind == "YoloV5Focus")
    blobs = net.extract(feeds, [focused, "output"])
    jaxnn.save(net.cut("output", focused), tmp_path / "rest.param")
    (expected,) = run_ncnn(tmp_path / "rest.param", {focused: blobs[focused]}, ["output"])
    # In float32, each is 6e-5 from the exact result, and they err in opposite directions.
    with jax.enable_x64():
        exact = np.asarray(net(np.float64(feeds["images"])))
    assert_close(blobs["output"], exact)
    assert_close(expected, exact)


@pytest.mark.filterwarnings("ignore:.* is ignored, as in ncnn")
@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_has_ncnns_shapes(name):
    path, feeds = corpus.path(name), corpus.feeds(name)
    graph, _ = NCNN.read(path, path)
    names = before_selection(graph)[:3]
    shapes = infer_shapes(graph, feeds, names)
    assert [shapes[name] for name in names] == [y.shape for y in run_ncnn(path, feeds, names)]


INT8_GRAPHS = [name for name in GRAPHS if name.endswith("int8")]


@pytest.mark.parametrize("name", INT8_GRAPHS if all_cases else ["bench_squeezenet_int8"])
def test_an_int8_graph_agrees_with_ncnn_on_random_weights(name, tmp_path):
    net, feeds = corpus.load(name, seed=0), corpus.feeds(name)
    jaxnn.save(net := net.cut(before_selection(net.graph)), path := tmp_path / "a.param")
    theirs = run_ncnn(path, feeds, net.outputs, use_packing_layout=False)
    for name, expected in zip(net.outputs, theirs):
        assert_close(net(feeds)[name], expected)


SEEDED = ["bench_resnet50", "bench_mobilenet_v3"]


@pytest.mark.parametrize("name", GRAPHS if all_cases else SEEDED)
def test_random_weights_keep_every_activation_of_order_one(name):
    net = corpus.load(name, seed=0)
    weighted = [node.outputs[0] for node in net.graph.nodes if node.name in net.weights]
    blobs = net.extract(corpus.feeds(name), weighted[:: max(len(weighted) // 8, 1)] + weighted[-1:])
    sizes = [float(np.sqrt(np.mean(np.square(blob)))) for blob in blobs.values()]
    assert min(sizes) > 0.03
    assert max(sizes) < 30


def test_a_decoder_gives_the_same_token_by_token_and_in_one_pass():
    net = corpus.load("bench_llm_qwen2_5_0_5b_decoder", seed=0)
    x, mask = normal(2, 896), np.float32([[0, -np.inf], [0, 0]])
    angles = normal(2, 32)
    tables = {"in2": np.cos(angles), "in3": np.sin(angles)}
    whole = net({"in0": x, "in1": mask, **tables})["out0"]
    caches = {}
    for step in range(2):
        token = {name: rows[step : step + 1] for name, rows in {"in0": x, **tables}.items()}
        outputs = net({**token, "in1": np.zeros((1, step + 1), np.float32), **caches})
        caches = {name.removeprefix("out_"): y for name, y in outputs.items() if "cache" in name}
        assert_close(outputs["out0"], whole[step : step + 1])
    del net
    gc.collect()
