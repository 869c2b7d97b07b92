"""`jaxnn.quantize`."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from jaxnn.core import Graph, QuantizationOptions, calling
from jaxnn.errors import Error, located, quoted, require
from jaxnn.net import Net, derive, unpack
from jaxnn.passes.filter_banks import front_end
from jaxnn.quantization.calibration import METHODS

SCHEMES, IO_TYPES = ("int8", "int4", "dynamic", "weights"), ("float32", "int8", "uint8")


def quantize(
    net: Net,
    samples: Iterable[Any] | None = None,
    *,
    method: Literal["auto", "minmax", "percentile", "kl"] = "auto",
    keep_float: str | Iterable[str] = (),
    table: str | os.PathLike[str] | None = None,
    scheme: Literal["int8", "int4", "dynamic", "weights"] = "int8",
    io_type: Literal["float32", "int8", "uint8"] = "float32",
) -> Net:
    """An int8 net of the same format. It can be trained like any other.

    Args:
        net: A float net.
        samples: Inputs like those in use, gone through once. Each is an array, a tuple or a dict.
        method: How much of each blob's range to cover: what does least to the outputs on the
            samples, all of it, 99.99% of its values, or by ncnn's KL.
        keep_float: Names of layers to leave in float, or patterns such as `"head/*"`.
        table: A file of ncnn2table's, instead of `samples`. What it leaves out stays in float.
        scheme: For TFLite and ONNX. "int4" gives most kernels four bits, with int8 blobs in TFLite
            and float ones in ONNX. "weights" and TFLite's "dynamic" leave the blobs in float, and
            need no samples. With "dynamic", the runtime rounds the input of each product itself.
        io_type: For TFLite's "int8" and "int4", the type of the file's inputs and outputs. The
            integers of an image input are its pixels.

    >>> jaxnn.quantize(net, xs, method="minmax")(x).shape
    (10,)
    """
    if not isinstance(net, Net):
        raise Error(f"can only quantise a jaxnn.Net, not {type(net).__name__}")
    graph, weights = unpack(net)
    with located(graph.source):
        options = checked_options(graph, method, keep_float, table, scheme, io_type)
        if scheme == "int8" and (samples is None) == (table is None):
            raise Error("needs either samples to calibrate on, or a `table`")
        require(scheme != "int4" or samples is not None, "needs samples for the scheme 'int4'")
    options = options._replace(keep_float={*options.keep_float, *front_end(graph, weights)})
    feeds = None if samples is None else calling.each(graph, samples)
    return derive(net, *graph.dialect.quantizer.quantize((graph, weights), feeds, options))


def checked_options(
    graph: Graph,
    method: str,
    keep_float: str | Iterable[str],
    table: Any,
    scheme: str,
    io_type: str,
) -> QuantizationOptions:
    if graph.is_quantized:
        raise Error("is quantised already: start from the float model, or from net.dequantized()")
    for name, value, known in [
        ("method", method, METHODS),
        ("scheme", scheme, SCHEMES),
        ("io_type", io_type, IO_TYPES),
    ]:
        require(value in known, f"the {name} must be one of {quoted(known)}, not {value!r}")
    quantizer = graph.dialect.quantizer
    layers = [node.name for node in graph.every_node if quantizer.can_keep_float(node.op)]
    kept = calling.matching(calling.names_of(keep_float), layers)
    options = QuantizationOptions(method, kept, table and Path(table), scheme, io_type)
    quantizer.check_options(options)
    return options


def save_table(net: Net, path: str | os.PathLike[str]) -> None:
    """Writes an int8 net's scales as ncnn2table does, for ncnn2int8 or `quantize(table=...)`.

    >>> save_table(jaxnn.quantize(net, xs, method="minmax"), "digits.table")
    >>> Path("digits.table").read_text().split()[0]
    'conv1_param_0'
    """
    graph, weights = unpack(net)
    check_int8(graph)
    graph.dialect.quantizer.write_table(graph, weights, Path(path))


def check_int8(graph: Graph) -> None:
    with located(graph.source):
        require(graph.is_rounded, "is not an int8 net, such as jaxnn.quantize gives")
