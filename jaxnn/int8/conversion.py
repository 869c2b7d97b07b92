"""A float ncnn net to an int8 one."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from jaxnn import calling
from jaxnn.errors import Error, located, quoted
from jaxnn.execute import Feeds, infer_shapes
from jaxnn.files import PathLike
from jaxnn.graph import Graph, Node
from jaxnn.loaders.ncnn import table as tables
from jaxnn.net import Net, derived, unpack
from jaxnn.op import Shape
from jaxnn.ops.ncnn.int8 import Calibrated
from jaxnn.passes import quantization
from jaxnn.passes.calibration import METHODS
from jaxnn.passes.fold import fold


def quantize(
    net: Net,
    samples: Iterable[Any] | None = None,
    *,
    method: Literal["minmax", "percentile", "kl"] = "kl",
    keep_float: str | Iterable[str] = (),
    table: PathLike | None = None,
) -> Net:
    """An int8 net for ncnn, with BatchNorm folded away. It can be trained like any other.

    Args:
        net: A float ncnn net.
        samples: Inputs like those in use, gone through once. Each is an array, a tuple or a dict.
        method: How much of each blob's range to cover: all, 99.99% of its values, or by ncnn's KL.
        keep_float: Names of layers to leave in float, or patterns such as `"head/*"`.
        table: A file of ncnn2table's, instead of `samples`. What it leaves out stays in float.
    """
    if not isinstance(net, Net):
        raise Error(f"can only quantise a jaxnn.Net, not {type(net).__name__}")
    original, unfolded = unpack(net)
    with located(original.source):
        check_quantizable(original)
        if method not in METHODS:
            raise Error(f"the method must be one of {quoted(METHODS)}, not {method!r}")
        if (samples is None) == (table is None):
            raise Error("needs either samples to calibrate on, or a `table`")
        feeds = calling.each(original, () if samples is None else samples)
        first = next(feeds) if table is None else None
        graph, weights = fold(original, unfolded, _shapes(original, first))
    kept = net.select(*calling.names_of(keep_float)).layers
    possible = quantization.candidates(graph)
    nodes = [node for node in possible if node.name not in kept]
    scales: Any = None if table is None else tables.read(Path(table), possible)
    with located(graph.source):
        if first is not None:
            nodes = [node for node in nodes if not node.constant]  # Unless a table lists them.
            everything = itertools.chain([first], feeds)
            scales = quantization.calibrated(graph, weights, nodes, everything, method)
        else:
            nodes = [node for node in nodes if _is_listed(node, scales.get(node.name, {}))]
            for name in scales:  # The table may be from before the folding.
                if weights[name].get("weight") is not unfolded[name].get("weight"):
                    scales[name].pop("weight_scale", None)
        if not nodes:
            raise Error("has no layer left to quantise")
        if bad := [name for name, own in weights.items() if not _is_finite(own)]:
            raise Error(f"has weights that are not finite in {quoted(bad)}")
        return derived(*quantization.quantized(graph, weights, nodes, scales))


def check_quantizable(graph: Graph) -> None:
    if graph.is_quantized:
        raise Error("is quantised already: start from the float model, or from net.dequantized()")
    if graph.tensors:
        raise Error("is a TFLite model, and int8 is made for ncnn: convert it to a .param first")


def _is_finite(tree: Any) -> bool:
    return all(np.isfinite(np.asarray(x)).all() for x in jax.tree.leaves(tree))


def _is_listed(node: Node, scales: dict[str, Any]) -> bool:
    """A layer that needs an input scale stays in float unless the table has both its rows."""
    if isinstance(node.op, Calibrated):
        return {"input_scale", "weight_scale"} <= scales.keys()
    return True


def _shapes(graph: Graph, sample: Feeds | None) -> dict[str, Shape]:
    if sample is not None:
        with located("sample 0"), calling.explained(graph, sample, graph.outputs):
            return infer_shapes(graph, sample, graph.outputs)
    # Only the ranks matter, so any photo will do where the file declares no size.
    for channels in (3, 1):
        shapes = (shape or (channels, 256, 256) for shape in graph.input_shapes)
        feeds = {n: jax.ShapeDtypeStruct(s, np.float32) for n, s in zip(graph.inputs, shapes)}
        with suppress(Error):
            return infer_shapes(graph, feeds, graph.outputs)
    return {}


def save_table(net: Net, path: PathLike) -> None:
    """Writes an int8 net's scales as ncnn2table does, for ncnn2int8 or `quantize(table=...)`."""
    graph, weights = unpack(net)
    check_int8(graph)
    tables.write(Path(path), (node for node in graph.nodes if node.op.is_quantized), weights)


def check_int8(graph: Graph) -> None:
    if graph.tensors or not graph.is_quantized:
        raise Error(f"{graph.source}: is not an int8 ncnn net, such as jaxnn.quantize gives")
