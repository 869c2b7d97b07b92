"""TFLite's dialect."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxnn.core import (
    Arrays,
    Dialect,
    Feeds,
    Files,
    Graph,
    Job,
    Model,
    Node,
    Shape,
    Signature,
    Tensor,
    WeightSpec,
)
from jaxnn.core.signatures import alone
from jaxnn.data import front_ends
from jaxnn.formats import declared
from jaxnn.formats.tflite import calling, forms, layout, peepholes, preparation, state
from jaxnn.formats.tflite.emitter import TfliteEmitter
from jaxnn.formats.tflite.micro import arena, source
from jaxnn.formats.tflite.quantizer import TfliteQuantizer, types
from jaxnn.formats.tflite.runtime import LiteRT
from jaxnn.loaders import tflite
from jaxnn.loaders.tflite import metadata, origin
from jaxnn.ops.tflite.detection import TFLite_Detection_PostProcess

_BLAZEFACE_SHAPES = [(896, 16), (2304, 16)]
_ONLY_IN_XNNPACK = {"Convolution2DTransposeBias"}
_WITHOUT_REFERENCE = {
    "SEGMENT_SUM",
    "STABLEHLO_AND",
    "STABLEHLO_CASE",
    "STABLEHLO_SHIFT_LEFT",
    "LOCAL_RESPONSE_NORMALIZATION",
}
"""The last has a reference kernel, but it differs from the one that runs in applications."""


def _front_end(graph: Graph) -> str | None:
    """That which the range of the input shows, or of the integers that it becomes at once."""
    ends = (*graph.inputs, *(name for node in graph.nodes[:1] for name in node.outputs))
    is_converted = graph.nodes and graph.nodes[0].op.kind == "QUANTIZE"
    x = graph.tensor(ends[bool(is_converted)]) if len(graph.inputs) == 1 else Tensor(())
    return front_ends.shown_by(x.shape, *np.multiply(x.limits(), x.scale)) if x.quantized else None


class TfliteDialect(Dialect[Graph]):
    name, suffixes, batch_shape, computes_sizes = "tflite", (tflite.SUFFIX,), (1,), True
    form, with_form = staticmethod(forms.form), staticmethod(forms.with_form)
    quantizer, runtime, emitter = TfliteQuantizer(), LiteRT, TfliteEmitter
    magic, holds_description = tflite.MAGIC, True
    peepholes, preparation = peepholes.PEEPHOLES, staticmethod(preparation.preparation)
    tensors = staticmethod(calling.tensors)
    call = staticmethod(declared.call)
    rearrange = staticmethod(declared.rearrange)
    whole_shape = staticmethod(declared.whole_shape)
    is_channels_first = staticmethod(layout.is_channels_first)
    propagate_types = staticmethod(types.propagate_types)
    needs_state = staticmethod(state.needs_state)
    with_state = staticmethod(state.with_state)
    memory, source_suffixes = staticmethod(arena.arena), source.SUFFIXES

    def hint(self, graph: Graph, feeds: Feeds, names: Sequence[str]) -> str:
        shapes = (str(graph.tensors[name].shape) for name in feeds if name in graph.tensors)
        return f", where the file declares {', '.join(shapes)}"

    def conventions(self, graph: Graph) -> dict[str, Any]:
        x = graph.tensor(graph.inputs[0]) if len(graph.inputs) == 1 else Tensor(())
        if name := _front_end(graph):
            return {"front_end": name}
        if not {"sample_rate", "front_end"}.isdisjoint(dict(graph.metadata)):
            return {}
        if (
            x.quantized and x.bits == 8 and len(x.shape) == 4
        ):  # Its 256 integers are the 256 shades.
            return {"mean": (-float(x.limits()[0]),), "norm": (float(x.scale),)}
        shapes = [graph.tensor(name).shape[1:] for name in graph.outputs]
        finds_faces = len(shapes) == 2 and shapes[0] in _BLAZEFACE_SHAPES
        return {"mean": (127.5,), "norm": (1 / 127.5,)} if finds_faces else {}

    def complete_cut(self, whole: Graph, part: Graph) -> Graph:
        if None not in part.input_shapes:
            return part
        shapes = tflite.blob_shapes(whole, part.inputs)
        inputs = (shapes.get(name, whole.tensor(name).shape) for name in part.inputs)
        return replace(part, input_shapes=tuple(inputs))

    def is_model(self, path: Path) -> bool:
        """Of the zip archives, only MediaPipe's `.task` bundles count."""
        return path.suffix == ".task" or not tflite.is_zip(path)

    def read(self, path: Path, file: Path) -> Model:
        return tflite.read(Graph(str(path), self), tflite.flatbuffer(path))

    def serialize(self, model: Model, path: Path, storage: str | None, *, strict: bool) -> Files:
        return {path: [tflite.serialize(*model, storage)]}

    def joined(self, entries: Mapping[str, Model]) -> Model:
        """Through a file, since the writer stores equal weights once, and the reader ties those."""
        graphs, weights = [], dict[str, Any]()
        for place, (name, (graph, own)) in enumerate(entries.items()):
            nodes = tuple(replace(node, name=f"{name}/{node.name}") for node in graph.nodes)
            whole = replace(origin.NEW_MODEL, name=name.encode(), subgraph=place)
            graphs.append(
                replace(graph, nodes=nodes, origin=whole, signatures=(Signature(name, place),))
            )
            weights |= {f"{name}/{layer}": arrays for layer, arrays in own.items()}
        data = tflite.serialize(replace(graphs[0], siblings=tuple(graphs[1:])), weights, None)
        return tflite.read(Graph(graphs[0].source, self), data)

    def main_entry(self, graph: Graph) -> Graph:
        return min([graph, *graph.siblings], key=origin.position)

    def holds_labels(self, graph: Graph, files: Files) -> bool:
        ((data,),) = files.values()
        return bool(metadata.labels(graph.origin)) and tflite.labels_in(data) == graph.labels

    def headers(self, model: Model, files: Files, path: Path) -> Files:
        (data,) = files[path.with_suffix(tflite.SUFFIX) if path.suffix in source.SUFFIXES else path]
        written, _ = tflite.read(Graph(str(path), self), data)
        return files | source.serialize(written, data, path)

    def storage_name(self, node: Node, spec: WeightSpec) -> str:
        op: Any = node.op
        return op.stored_types[spec.name].dtype.replace("bfloat", "bf").replace("float", "fp")

    def shape_hints(self, graph: Graph) -> dict[str, Shape]:
        blobs = (
            n for node in graph.nodes if node.op.unsupported for n in node.inputs + node.outputs
        )
        return {name: graph.tensor(name).shape for name in blobs if not graph.free_axes(name)}

    def comparable(
        self, node: Node, ours: np.ndarray, theirs: np.ndarray, blobs: Arrays
    ) -> tuple[np.ndarray, np.ndarray]:
        op, has_rows = node.op, ours.shape == theirs.shape and ours.ndim > 1
        if not (isinstance(op, TFLite_Detection_PostProcess) and has_rows):
            return ours, theirs
        # LiteRT leaves the rows past the count as the memory was.
        per_box = 1 if op.use_regular_nms else op.max_classes_per_detection
        used = int(blobs[node.outputs[-1]][0]) * per_box
        return ours[:, :used], theirs[:, :used]

    def job(self, model: Model, blobs: Sequence[str], folder: Path, *, as_loaded: bool) -> Job:
        graph = model[0]
        if as_loaded:
            data, subgraph = tflite.flatbuffer(Path(graph.source)), origin.position(graph)
        else:
            data, subgraph = tflite.serialize(alone(graph), model[1], "fp32"), 0
        keys = tflite.tensor_indices(graph, data, subgraph)
        outputs = [keys[name] for name in blobs if name in keys]
        (path := folder / "net.tflite").write_bytes(tflite.with_outputs(data, subgraph, outputs))
        ops = list(_operators(graph))
        if any(op.kind in _ONLY_IN_XNNPACK for op in ops):
            return Job(f"{LiteRT.name} (XNNPACK)", [path], keys, {})
        if any(map(_lacks_a_reference, ops)):
            return Job(f"{LiteRT.name} (fast kernels)", [path], keys, {"delegate": False})
        return Job(LiteRT.name, [path], keys, {"reference": True})


def _operators(graph: Graph) -> Iterator[Any]:
    for node in graph.every_node:
        yield node.op
        for _, inner in getattr(node.op, "subgraphs", ()):
            yield from _operators(inner)


def _lacks_a_reference(op: Any) -> bool:
    has_blocks = op.kind == "FULLY_CONNECTED" and op.ins[1].block_size and not op.ins[1].dequantized
    return bool(has_blocks) or op.kind in _WITHOUT_REFERENCE


TFLITE = TfliteDialect()
