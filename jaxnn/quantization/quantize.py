"""`jaxnn.quantize`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from jaxnn.core import Graph, calling
from jaxnn.errors import Error, located, quoted, require
from jaxnn.net import Net, derived, unpack
from jaxnn.quantization.calibration import METHODS


def quantize(
    net: Net,
    samples: Iterable[Any] | None = None,
    *,
    method: Literal["minmax", "percentile", "kl"] = "kl",
    keep_float: str | Iterable[str] = (),
    table: str | os.PathLike[str] | None = None,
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
    graph, weights = unpack(net)
    with located(graph.source):
        check_quantizable(graph)
        if method not in METHODS:
            raise Error(f"the method must be one of {quoted(METHODS)}, not {method!r}")
        if (samples is None) == (table is None):
            raise Error("needs either samples to calibrate on, or a `table`")
    kept = net.select(*calling.names_of(keep_float)).layers
    feeds = None if samples is None else calling.each(graph, samples)
    path = None if table is None else Path(table)
    return derived(*graph.dialect.quantizer.quantize((graph, weights), feeds, method, kept, path))


def check_quantizable(graph: Graph) -> None:
    if graph.is_quantized:
        raise Error("is quantised already: start from the float model, or from net.dequantized()")
    graph.dialect.quantizer.check_can_quantize()


def save_table(net: Net, path: str | os.PathLike[str]) -> None:
    """Writes an int8 net's scales as ncnn2table does, for ncnn2int8 or `quantize(table=...)`."""
    graph, weights = unpack(net)
    check_int8(graph)
    graph.dialect.quantizer.write_table(graph, weights, Path(path))


def check_int8(graph: Graph) -> None:
    with located(graph.source):
        graph.dialect.quantizer.check_can_quantize()
        require(graph.is_quantized, "is not an int8 ncnn net, such as jaxnn.quantize gives")
