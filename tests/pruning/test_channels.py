"""Removing any groups of channels equals zeroing what reads them, in jaxnn and in the runtime."""

import numpy as np
import pytest

import jaxnn
from jaxnn.inspection.summary.tracing import trace
from jaxnn.net import derive, unpack
from jaxnn.passes import channels
from jaxnn.passes.logits import up_to_logits
from jaxnn.pruning.budget import Budget
from tests import corpus
from tests.litert import run_litert
from tests.oracle import all_cases, assert_close, needs_data, normal, run_ncnn, write_model
from tests.pruning.models import conv

pytestmark = pytest.mark.usefixtures("_quick_compiles")
SPLIT = "Split split 1 2 a left right"
BLOCKS = {
    "residual": [SPLIT, conv("b", "left", 32, 32, 3), "BinaryOp sum 2 1 b right y"],
    "concatenation": [
        SPLIT,
        conv("b", "left", 32, 32),
        "Concat both 2 1 b right c",
        conv("y", "c", 64, 32),
    ],
    "slice": ["Slice s 1 2 a b c -23300=2,-233,-233", conv("d", "b", 16, 16), "Concat j 2 1 c d y"],
    "crop": ["Crop c 1 1 a b -23309=1,8 -23310=1,32 -23311=1,0", conv("y", "b", 24, 32)],
    "depthwise": [conv("b", "a", 32, 64, 3, groups=32), conv("y", "b", 64, 32)],
    "grouped": [conv("y", "a", 32, 32, 3, groups=2)],
    "per channel": ["BatchNorm n 1 1 a b 0=32", "PReLU p 1 1 b c 0=32", "Scale s 1 1 c y 0=32 1=1"],
    "excitation": [
        SPLIT,
        "Pooling p 1 1 left p 0=1 4=1",
        "InnerProduct down 1 1 p d 0=16 1=1 2=512 9=1",
        "InnerProduct up 1 1 d u 0=32 1=1 2=512 9=4",
        "BinaryOp m 2 1 right u y 0=2",
    ],
    "padding": [
        SPLIT,
        "Padding p 1 1 left p 8=16",
        conv("b", "right", 32, 48),
        "BinaryOp sum 2 1 p b c",
        conv("y", "c", 48, 32),
    ],
    "constant": ["MemoryData m 0 1 m 0=1 1=1 2=32", "BinaryOp s 2 1 a m y 0=4"],
    "shuffle": ["ShuffleChannel s 1 1 a b 0=2", conv("y", "b", 32, 32)],
    "upsampling": [
        "Pooling p 1 1 a b 1=2 2=2",
        "Deconvolution d 1 1 b c 0=32 1=2 3=2 5=1 6=4096",
        "Interp i 1 1 c e 0=2 1=0.5 2=0.5",
        conv("f", "e", 32, 128),
        "PixelShuffle s 1 1 f y 0=2",
    ],
    "rows": [
        "Reshape r 1 1 a r 0=16 1=32",
        "Permute p 1 1 r p 0=1",
        "InnerProduct d 1 1 p d 0=32 1=1 2=1024",
        "Permute q 1 1 d q 0=1",
        "Reshape s 1 1 q y 0=4 1=4 2=32",
    ],
}


def randomly_pruned(net, shapes):
    """The net without some channels, and with zeros in their place."""
    graph, weights = unpack(net)
    known = trace(graph, shapes)
    found = channels.dependencies(graph, known.shapes)
    budget, worth = Budget(graph, found, known.flops, known.shapes), np.random.default_rng(0).random
    share = 0.8 * sum(budget.least().values()) + 0.2
    kept = budget.choose(
        np.ones(found.count, bool), worth(found.count), share, "flops", packed=True
    )
    zeroed = dict(weights)
    for layer, flow in found.flows.items():
        if flow.summed:
            stays = kept[found.groups[flow.slices["weight"][-2]]]
            zeroed[layer] = {**weights[layer], "weight": weights[layer]["weight"] * stays[:, None]}
    return derive(net, *channels.without(graph, weights, found, kept)), derive(net, graph, zeroed)


@pytest.mark.parametrize("suffix", [".param", ".tflite"])
@pytest.mark.parametrize("block", BLOCKS)
def test_channels_go_together_through(block, suffix, tmp_path):
    ends = "Flatten flat 1 1 y flat", "InnerProduct out 1 1 flat out 0=3 1=1 2=1536"
    lines = "Input x 0 1 x 0=4 1=4 2=3", conv("a", "x", 3, 32, 3, "9=1"), *BLOCKS[block], *ends
    path = tmp_path / f"a{suffix}"
    jaxnn.save(jaxnn.load(write_model(tmp_path, *lines), seed=0), path)
    net = jaxnn.optimize(jaxnn.load(path))
    small, zeroed = randomly_pruned(net, ())
    assert small.summary().flops < net.summary().flops
    jaxnn.save(small, path)
    x = normal(*net.input_shapes[0])
    (y,) = (
        run_ncnn(path, {"x": x}, ["out"])
        if suffix == ".param"
        else run_litert(path.read_bytes(), [x])
    )
    assert_close(y, zeroed(x))
    widths = [
        next(w.shape[-1] for w in n.op.weights()) for n in small.graph.nodes if any(n.op.weights())
    ]
    assert widths[0] < 32


def test_tflites_shuffle_of_three_operators_loses_as_many_channels_as_ncnns(tmp_path):
    lines = conv("a", "x", 3, 64), "ShuffleChannel s 1 1 a b 0=2", conv("y", "b", 64, 2, 3)
    path = write_model(tmp_path, "Input x 0 1 x 0=4 1=4 2=3", *lines)
    jaxnn.save(original := jaxnn.load(path, seed=0), tmp_path / "a.tflite")
    converted = jaxnn.load(tmp_path / "a.tflite")
    assert "RESHAPE TRANSPOSE RESHAPE" in " ".join(node.op.kind for node in converted.graph.nodes)
    for net in original, converted:
        small = jaxnn.prune(net, [normal(*net.input_shapes[0])], flops=0.5)
        assert small.summary().flops == net.summary().flops // 2


SAMPLE = "nanodet_m", "blazeface_short_f16"
REAL = [n for n, entry in corpus.MANIFEST.items() if entry["format"] != "ncnn-graph"]


@needs_data
@pytest.mark.parametrize("name", REAL if all_cases else SAMPLE)
def test_a_real_model_loses_channels_as_if_they_were_zero(name, tmp_path):
    net = corpus.load(name)
    if any(node.op.unsupported for node in net.graph.nodes):
        with pytest.raises(jaxnn.Error, match="cannot run"):
            jaxnn.prune(net, [corpus.feeds(name)])
        return
    net, feeds = jaxnn.optimize(net.dequantized()), corpus.feeds(name)
    net = derive(net, up_to_logits(net.graph))
    small, zeroed = randomly_pruned(net, [np.shape(feeds[n]) for n in net.inputs])
    for ours, expected in zip(small(feeds).values(), zeroed(feeds).values()):
        assert_close(ours, expected)
