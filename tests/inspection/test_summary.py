"""`net.summary`, and how a net and its summary look."""

import json
import tracemalloc
from html.parser import HTMLParser

import jax
import numpy as np
import pytest
import treescope

import jaxnn
from jaxnn.files import read_graph
from jaxnn.inspection.summary import tracing
from tests import corpus
from tests.loaders.test_weights import STORED, dense
from tests.oracle import needs_data, normal, run_ncnn, write_model


def bare(folder, *lines):
    path = write_model(folder, *lines)
    path.with_suffix(".bin").unlink()
    return path


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * ("backend_compile" in event))

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_the_shapes_are_those_of_ncnn(net, model):
    layers = net.summary((3, 6, 10)).layers
    shapes = {n: s for layer in layers for n, s in zip(layer.outputs, layer.output_shapes)}
    blobs = run_ncnn(model, {"data": normal(3, 6, 10)}, list(shapes))
    assert list(shapes.values()) == [blob.shape for blob in blobs]


def test_parameters_count_every_stored_number(net):
    assert net.summary().parameters == sum(x.size for x in jax.tree.leaves(net))
    assert "189, of which 181 are trainable" in str(net.summary())


def test_a_derived_net_has_its_own_summary(net):
    assert net.replace_head(7).without_softmax().summary().outputs == {"logits": (7,)}


@pytest.mark.parametrize(
    ("line", "shape", "multiply_adds"),
    [
        ("Convolution 0=4 1=3 3=2 4=1 5=1 6=108", (3, 8, 8), 4 * 4 * 108),
        ("Convolution 0=4 1=1 6=32", (8, 5, 5), 5 * 5 * 32),
        ("ConvolutionDepthWise 0=4 1=3 2=2 6=36 7=4", (4, 8, 8), 4 * 4 * 36),
        ("ConvolutionDepthWise 0=6 1=3 6=108 7=2", (4, 8, 8), 6 * 6 * 108),
        ("Convolution1D 0=4 1=3 6=24", (2, 10), 8 * 24),
        ("Deconvolution 0=2 1=4 3=2 4=1 6=96", (3, 5, 5), 5 * 5 * 96),
        ("DeconvolutionDepthWise 0=3 1=4 3=2 6=48 7=3", (3, 5, 5), 5 * 5 * 48),
        ("InnerProduct 0=5 2=60", (3, 2, 2), 60),
        ("LSTM 0=8 1=384 2=2", (7, 6), 2 * 7 * 4 * 8 * (6 + 8)),
        ("MultiHeadAttention 0=8 1=2 2=64", (5, 8), 4 * 5 * 64 + 2 * 5 * 5 * 8),
        ("Embed 0=8 1=100 3=800", (5,), 0),
        ("Pooling 0=1 1=2 2=2", (3, 8, 8), 0),
    ],
)
def test_flops_are_twice_the_multiply_adds(line, shape, multiply_adds, tmp_path):
    path = bare(tmp_path, "Input x 0 1 x", line.replace(" ", " layer 1 1 x y ", 1))
    assert jaxnn.summarize(path, shape).flops == 2 * multiply_adds


@needs_data
@pytest.mark.parametrize(
    ("name", "multiply_adds"),
    [
        # ncnn's benchmark has a projection in the first block, where the paper has none.
        ("bench_resnet18", 1.814e9 + 56 * 56 * 64 * 64),
        ("bench_vgg16", 15.47e9),
        ("bench_mobilenet", 569e6),
    ],
)
def test_flops_are_the_published_ones(name, multiply_adds):
    summary = jaxnn.summarize(corpus.path(name), (3, 224, 224))
    assert summary.flops == pytest.approx(2 * multiply_adds, rel=1e-3)


@needs_data
@pytest.mark.parametrize(
    "names",
    [
        ("ultraface_rfb_320", "ultraface_rfb_320_f32"),
        ("dtln_1", "dtln_1_dynamic"),
        ("resnet8_cifar_f32", "resnet8_cifar_int8"),
    ],
)
def test_flops_do_not_depend_on_the_format_or_on_quantisation(names, compilations):
    def flops(name):
        shapes = [each["shape"] for each in corpus.MANIFEST[name]["inputs"]]
        return jaxnn.summarize(corpus.path(name), *shapes).flops

    assert flops(names[0]) == flops(names[1]) > 0
    assert not compilations


@needs_data
@pytest.mark.parametrize(
    ("name", "storage"),
    [
        ("blazeface_short_f16", "fp16"),
        ("micro_speech_int8", "int8"),
        ("kws_dscnn_dynamic", "int8"),
        ("mobilenet_v1_025_uint8", "uint8"),
        ("mnist_lstm_f32", "fp32"),
    ],
)
def test_tflite_has_the_storage_and_the_shapes_of_its_file(name, storage):
    summary = jaxnn.summarize(corpus.path(name))
    assert max(summary.layers, key=lambda layer: layer.parameters).storage == storage
    declared = read_graph(corpus.path(name)).tensors
    for layer in summary.layers:
        assert layer.output_shapes == tuple(declared[blob].shape for blob in layer.outputs)


@needs_data
def test_tflite_takes_one_sample_with_or_without_the_leading_1():
    net = corpus.load("micro_speech_int8")
    (shape,) = net.input_shapes
    assert net.summary(shape[1:]) == net.summary(shape) == net.summary()
    with pytest.raises(jaxnn.Error, match="shape of one sample"):
        net.summary((2, *shape[1:]))


@pytest.mark.parametrize("storage", STORED)
def test_each_storage_of_ncnn_has_its_name(storage, tmp_path):
    layer = jaxnn.load(dense(tmp_path, STORED[storage])).summary().layers[1]
    assert [weight.storage for weight in layer.weights] == [storage.split()[-1], "fp32"]
    assert layer.storage == storage.split()[-1]


@pytest.mark.parametrize(
    ("term", "storage"), [(2, "int8"), (400, "int4"), (611, "int6"), (812, "int8")]
)
def test_a_quantised_kernel_has_its_bits_and_the_flops_of_a_float_one(term, storage, tmp_path):
    path = write_model(tmp_path, "Input x 0 1 x", f"Gemm op 1 1 x y 3=1 5=1 8=5 9=2000 18={term}")
    jaxnn.save(unsaved := jaxnn.load(path, seed=0), path)
    for net in unsaved, jaxnn.load(path):
        layer = net.summary((3, 2000)).layers[1]
        assert [weight.storage for weight in layer.weights[:2]] == [storage, "fp32"]
        assert layer.flops == 2 * 3 * 2000 * 5


def test_it_compiles_nothing(net, compilations):
    assert str(net.summary()) != str(net.summary((3, 9, 9)))
    assert not compilations
    net(normal(3, 8, 8))
    assert compilations


def test_a_bare_param_allocates_no_weights(tmp_path):
    path = bare(tmp_path, "Input x 0 1 x 0=32768", f"InnerProduct fc 1 1 x y 0=32768 2={2**30}")
    arrays = len(jax.live_arrays())
    tracemalloc.start()
    summary = jaxnn.summarize(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (summary.parameters, summary.flops, summary.layers[1].storage) == (2**30, 2**31, None)
    assert peak < 2**24
    assert len(jax.live_arrays()) <= arrays


def test_unreadable_weights_are_left_out_with_a_warning(model):
    model.with_suffix(".bin").write_bytes(bytes(10))
    with pytest.warns(UserWarning, match="the weights are left out.*cut short"):
        assert jaxnn.summarize(model).parameters == 189


@needs_data
def test_a_decoder_starts_with_empty_caches():
    name = "bench_llm_qwen3_0_6b_decoder"
    shapes = {each["name"]: each["shape"] for each in corpus.MANIFEST[name]["inputs"][:4]}
    summary = jaxnn.summarize(corpus.path(name), *shapes.values())
    assert summary.inputs["cache_k0"] == (0,)
    assert all(summary.outputs.values())
    assert summary.flops == pytest.approx(2 * shapes["in0"][0] * summary.parameters, rel=0.01)


def test_without_a_shape_only_what_depends_on_it_is_unknown(tmp_path):
    lines = "Input a 0 1 a", "Input b 0 1 b 0=4", "ReLU r 1 1 a x", "InnerProduct f 1 1 b y 0=2 2=8"
    summary = jaxnn.summarize(bare(tmp_path, *lines))
    assert (summary.outputs, summary.flops) == ({"x": None, "y": (2,)}, None)
    assert "at least 16 (8 multiply-adds), without a shape for a" in str(summary)
    assert jaxnn.summarize(tmp_path, (5,), None).outputs == {"x": (5,), "y": (2,)}


def test_an_unknown_type_hides_only_what_follows_it(tmp_path):
    lines = "Input x 0 1 x 0=4", "Split s 1 2 x a b", "Odd o 1 1 a c", "ReLU r 1 1 c d"
    summary = jaxnn.load(bare(tmp_path, *lines, "ReLU q 1 1 b e")).summary()
    assert summary.outputs == {"d": None, "e": (4,)}
    assert "o (Odd) cannot run: unknown layer type" in str(summary)


@pytest.mark.parametrize("hint", ["4,3,4,5,6", "5,3,4,5,1,6"])
def test_shape_hints_bridge_an_unknown_type_at_their_own_size(hint, tmp_path):
    lines = "Input x 0 1 x -23330=4,3,8,8,3", f"Odd o 1 1 x a -23330={hint}", "Flatten f 1 1 a y"
    path = bare(tmp_path, *lines)
    assert jaxnn.summarize(path).layers[2].input_shapes == ((6, 5, 4),)
    assert jaxnn.summarize(path, (3, 8, 8)).outputs == {"y": (120,)}
    assert jaxnn.summarize(path, (3, 9, 9)).outputs == {"y": None}


def test_a_declared_shape_that_does_not_fit_is_a_problem(tmp_path):
    path = bare(tmp_path, "Input x 0 1 x 0=5", "InnerProduct fc 1 1 x y 0=2 2=8")
    assert "it got (5,)" in jaxnn.summarize(path).layers[1].problem


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(8, 8, 3)], "layer 'conv1'.*looks channels-last"),
        ([3, 8, 8], "takes a shape for each input"),
        ([8], "needs a shape of positive sizes"),
        ([(3, -1, 8)], "needs a shape of positive sizes"),
        ([(3, 8.5, 8)], "needs a shape of positive sizes"),
        ([np.zeros((3, 8, 8))], "not ndarray"),
    ],
)
def test_a_wrong_shape_is_refused(shapes, message, net):
    with pytest.raises(jaxnn.Error, match=f"model.param: .*{message}"):
        net.summary(*shapes)


def test_a_deep_net_traces_each_distinct_layer_once(tmp_path, monkeypatch):
    kinds = "Convolution c{0} 1 1 {0} {1} 0=2 1=3 4=1 6=36", "ReLU r{0} 1 1 {0} {1}"
    lines = (kinds[i % 2].format(i, i + 1) for i in range(9_999))
    traced, apply = [], tracing.apply
    monkeypatch.setattr(tracing, "apply", lambda op, *rest: traced.append(op) or apply(op, *rest))
    summary = jaxnn.summarize(bare(tmp_path, "Input x 0 1 0", *lines), (2, 4, 4))
    assert summary.flops == 5_000 * 2 * 16 * 36
    assert len(traced) == 2


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_markup_and_control_characters_stay_text(tmp_path):
    name, shown = "<b>[bold]&amp;\x1b[2J\u202e", r"<b>[bold]&amp;\x1b[2J\u202e"
    lines = f"Input i 0 1 x{name} 0=3", f"T{name} l{name} 1 1 x{name} y{name}"
    (tmp_path / "labels.txt").write_text(f"c{name}", encoding="utf-8")
    net = jaxnn.load(write_model(tmp_path, *lines))
    summary = net.summary()
    pages = Page(summary._repr_html_()), Page(net._repr_html_())
    for text, prefixes in (
        (str(summary), "xTlyc"),
        (pages[0].text, "xTlyc"),
        (pages[1].text, "xTyc"),
    ):
        assert all(prefix + shown in text for prefix in prefixes)
        assert text.replace("\n", "").isprintable()
    assert pages[0].tags | pages[1].tags == {"div", "table", "thead", "tbody", "tr", "th", "td"}
    assert json.loads(json.dumps(summary.to_dict()))["layers"][1]["name"] == f"l{name}"


@pytest.mark.filterwarnings("ignore::DeprecationWarning:treescope")
def test_a_net_shows_a_short_view_and_flax_still_shows_its_weights(net):
    text = Page(net._repr_html_()).text
    assert all(part in text for part in ("data (3x8x8)", "prob", "10: 1 Input", "189"))
    assert len(text.splitlines()) < 8
    tree = treescope.render_to_html(net, compressed=False)  # What nnx.display shows.
    assert all(part in tree for part in ("fire/dw", "Param", "BatchStat"))
