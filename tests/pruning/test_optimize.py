"""`optimize` gives the runtime's results of the original, from fewer layers."""

import numpy as np
import pytest

import jaxnn
from jaxnn.core import Builder, Graph, Tensor
from jaxnn.formats.tflite import TFLITE
from jaxnn.ops.tflite import OPERATORS
from tests import corpus
from tests.formats.test_signatures import write_codec
from tests.litert import run_litert
from tests.oracle import assert_close, needs_data, normal, run_ncnn, write_model
from tests.pruning.models import conv

pytestmark = pytest.mark.usefixtures("_quick_compiles")
CONV, POOL = conv("a", "x", 3, 3, 3), "Pooling p 1 1 x p 0=1 4=1"
CASES = {
    "normalisation": (
        [CONV, "BatchNorm n 1 1 a b 0=3", "Scale s 1 1 b c 0=3 1=1", "Bias d 1 1 c y 0=3"],
        "Convolution",
    ),
    "a scale alone": (["BatchNorm n 1 1 x b 0=3", "Scale s 1 1 b y 0=3 1=1"], "BatchNorm"),
    "arithmetic": (
        [
            CONV,
            "MemoryData m 0 1 m 0=3",
            "UnaryOp u 1 1 m e 0=7",
            "BinaryOp b 2 1 e a c 0=1",
            "BinaryOp d 1 1 c y 0=3 1=1 2=3.0",
        ],
        "Convolution",
    ),
    "a stored number": (["MemoryData m 0 1 m 0=1", "BinaryOp b 2 1 m x y 0=3"], "BinaryOp"),
    "activations": ([CONV, "ReLU r 1 1 a b", "Clip c 1 1 b y 0=-1.0 1=0.5"], "Convolution"),
    "one slope": ([CONV, "PReLU r 1 1 a y 0=1"], "Convolution"),
    "padding": (["Padding p 1 1 x b 0=1 1=2 3=1 5=0.5", conv("y", "b", 3, 2)], "Convolution"),
    "other padding": (
        ["Padding p 1 1 x b 0=1 5=0.5", conv("y", "b", 3, 2, 3)],
        "Padding Convolution",
    ),
    "idle layers": (
        [CONV, "Dropout d 1 1 a b", "Noop n 1 1 b c", "Pooling p 1 1 c e 1=1", "Split s 1 1 e y"],
        "Convolution",
    ),
    "transposes": ([CONV, "Permute p 1 1 a b 0=3", "Permute q 1 1 b y 0=4"], "Convolution"),
    "means": (
        [
            "Reduction r 1 1 x b 0=3 1=0 -23303=1,2 5=1",
            "Reduction s 1 1 b y 0=3 1=0 -23303=1,1 5=1",
        ],
        "Pooling",
    ),
    "vectors": (
        [POOL, "Flatten f 1 1 p b", conv("c", "b", 3, 2), "Reshape r 1 1 c y 0=2"],
        "Pooling InnerProduct",
    ),
    "weighted sum": (
        ["Split s 1 2 x a b", "BinaryOp m 1 1 a c 0=2 1=1 2=3.0", "BinaryOp d 2 1 c b y"],
        "Split Eltwise",
    ),
    "gate": (
        [
            "Split s 1 2 x a b",
            "Pooling p 1 1 a p 0=1 4=1",
            "Reshape r 1 1 p g 0=1 1=1 2=3",
            "BinaryOp m 2 1 b g y 0=2",
        ],
        "Split Pooling BinaryOp",
    ),
    "a shared blob": (
        [CONV, "Split s 1 2 a b c", "ReLU r 1 1 b d", "BinaryOp m 2 1 c d y 0=2"],
        "Convolution Split ReLU BinaryOp",
    ),
}


def kinds(net):
    return " ".join(layer.type for layer in net.summary().layers if layer.type != "Input")


@pytest.mark.parametrize("case", CASES)
def test_ncnn_gives_the_same_from_fewer_layers(case, tmp_path):
    lines, left = CASES[case]
    path = write_model(tmp_path, "Input x 0 1 x 0=5 1=4 2=3", *lines)
    jaxnn.save(jaxnn.load(path, seed=0), path, storage="fp16")
    jaxnn.save(jaxnn.optimize(jaxnn.load(path)), tidy := tmp_path / "tidy.param")
    assert kinds(jaxnn.load(tidy)) == left
    feeds = {"x": normal(3, 4, 5)}
    assert_close(*run_ncnn(tidy, feeds, ["y"]), *run_ncnn(path, feeds, ["y"]), 1e-5)


def test_litert_gives_the_same_from_one_operator_under_the_same_names(tmp_path):
    builder, shape = Builder(Graph("a", TFLITE)), (1, 6, 6, 3)

    def add(kind, source, *stored, **options):
        return builder.add(
            op := OPERATORS[kind].of(Tensor(shape), *stored, **options),
            source,
            weights={
                w.name: stored[i - 1].transpose(w.order) for i, w in zip(op.stored, op.weights())
            },
        )[0]

    y = add("PAD", "x", np.int32([[0, 0], [0, 1], [0, 1], [0, 0]]))
    y = add("CONV_2D", y, normal(3, 3, 3, 3), normal(3), padding=1, stride_w=2, stride_h=2)
    y = add("TRANSPOSE", add("TRANSPOSE", y, np.int32([0, 3, 1, 2])), np.int32([0, 2, 3, 1]))
    y = add("RELU6", add("SUB", add("MUL", y, normal(3, seed=1)), normal(3, seed=2)))
    add("TANH", y)  # Nothing uses it.
    model = builder.finish(inputs=("x",), outputs=(y,), input_shapes=(shape,))
    jaxnn.save(jaxnn.Net(*model), path := tmp_path / "a.tflite")
    jaxnn.save(jaxnn.optimize(net := jaxnn.load(path)), tidy := tmp_path / "tidy.tflite")
    assert kinds(result := jaxnn.load(tidy)) == "CONV_2D"
    assert (result.inputs, result.outputs) == (net.inputs, net.outputs)
    assert_close(
        *run_litert(tidy.read_bytes(), [x := normal(*shape)]),
        *run_litert(path.read_bytes(), [x]),
        1e-5,
    )


def test_the_saved_outputs_keep_their_order(tmp_path):
    heads = conv("p", "a", 3, 2), conv("q", "b", 3, 2), "ReLU r 1 1 q first", "ReLU s 1 1 p second"
    path = write_model(tmp_path, "Input x 0 1 x", "Split split 1 2 x a b", *heads)
    jaxnn.save(jaxnn.optimize(jaxnn.load(path, seed=0)), path)
    assert jaxnn.load(path).outputs == ("first", "second")


def test_every_signature_keeps_its_results(tmp_path):
    net = jaxnn.load(write_codec(tmp_path / "codec.tflite"))
    jaxnn.save(jaxnn.optimize(net), path := tmp_path / "tidy.tflite")
    for name in net.signatures:
        ours, theirs = jaxnn.load(path).signature(name), net.signature(name)
        feeds = {n: normal(*shape) for n, shape in zip(theirs.inputs, theirs.input_shapes)}
        for key, y in theirs(feeds).items():
            assert_close(ours(feeds)[key], y)


def test_convert_has_a_flag_for_it(model, jaxnn_command):
    result = jaxnn_command("convert", model, "tidy.param", "--optimize")
    assert "10 layers became 8" in result.out


@needs_data
@pytest.mark.parametrize(
    ("name", "by_ncnnoptimize"),
    {
        "squeezenet_v1_1_parambin": 48,
        "ultraface_rfb_320": 80,
        "ppocr_cls": 117,
        "hair_seg_keras": 138,
    }.items(),
)
def test_a_real_model_has_no_more_layers_than_from_ncnns_own_tool(name, by_ncnnoptimize, tmp_path):
    net, feeds = corpus.load(name), corpus.feeds(name)
    jaxnn.save(tidy := jaxnn.optimize(net), path := tmp_path / "tidy.param")
    assert len(tidy.graph.nodes) <= by_ncnnoptimize
    for ours, theirs in zip(*(run_ncnn(p, feeds, net.outputs) for p in (path, corpus.path(name)))):
        assert_close(ours, theirs)
