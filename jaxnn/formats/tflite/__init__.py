"""TFLite's dialect."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxnn.core import Dialect, Feeds, Files, Graph, Job, Model, Node, Tensor, WeightSpec
from jaxnn.core.execution import declared_feeds, infer_shapes
from jaxnn.errors import require
from jaxnn.formats.tflite import calling, layout
from jaxnn.inspection.runtimes import LiteRT
from jaxnn.loaders import tflite
from jaxnn.loaders.sidecars import labels_files
from jaxnn.loaders.tflite import metadata
from jaxnn.quantization.tflite import TfliteQuantizer, types

_BLAZEFACE_SHAPES = [(896, 16), (2304, 16)]
_ONLY_IN_XNNPACK = {"Convolution2DTransposeBias"}


class TfliteDialect(Dialect):
    name, suffixes, batch_shape, computes_sizes = "tflite", (tflite.SUFFIX,), (1,), True
    quantizer, runtime = TfliteQuantizer(), LiteRT
    tensors = staticmethod(calling.tensors)
    call = staticmethod(calling.call)
    rearrange = staticmethod(calling.rearrange)
    whole_shape = staticmethod(calling.whole_shape)
    is_channels_first = staticmethod(layout.is_channels_first)
    propagate_types = staticmethod(types.propagate_types)

    def check_feed(self, name: str, x: Any, *, batched: bool) -> None:
        require(not batched, "only ncnn has a batch axis of its own: pass the array itself")

    def hint(self, graph: Graph, feeds: Feeds, names: Sequence[str]) -> str:
        shapes = (str(graph.tensors[name].shape) for name in feeds if name in graph.tensors)
        return f", where the file declares {', '.join(shapes)}"

    def conventions(self, graph: Graph) -> dict[str, Any]:
        x = graph.tensor(graph.inputs[0]) if len(graph.inputs) == 1 else Tensor(())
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
        shapes = infer_shapes(whole, declared_feeds(whole), part.inputs)
        return replace(part, input_shapes=tuple(shapes[name] for name in part.inputs))

    def read(self, path: Path, file: Path) -> Model:
        return tflite.read(Graph(str(path), self), tflite.flatbuffer(path))

    def serialize(self, model: Model, path: Path, storage: str | None, *, strict: bool) -> Files:
        labels = labels_files(model[0], path, embedded=metadata.holds_labels(model[0].origin))
        return {path: [tflite.serialize(*model, storage)], **labels}

    def storage_name(self, node: Node, spec: WeightSpec) -> str:
        op: Any = node.op
        index = next(index for index, name in op.stored.items() if name == spec.name)
        return op.ins[index].dtype.replace("float", "fp")

    def job(self, model: Model, blobs: Sequence[str], folder: Path, *, as_loaded: bool) -> Job:
        graph = in_file = model[0]
        if as_loaded:
            data = tflite.flatbuffer(Path(graph.source))
        else:  # Names that repeat may now be numbered otherwise.
            data = tflite.serialize(replace(graph, other_signatures=()), model[1], "fp32")
            in_file, _ = tflite.read(graph, data)
        indices = tflite.tensor_indices(data)
        pairs = zip(*([*each.inputs, *each.computed] for each in (graph, in_file)), strict=True)
        keys = {name: indices[name_in_file] for name, name_in_file in pairs}
        (path := folder / "net.tflite").write_bytes(
            tflite.with_outputs(data, [keys[n] for n in blobs])
        )
        reference = _ONLY_IN_XNNPACK.isdisjoint(node.op.kind for node in graph.nodes)
        title = LiteRT.name if reference else f"{LiteRT.name} (XNNPACK)"
        return Job(title, [path], keys, {"reference": reference})


TFLITE = TfliteDialect()
