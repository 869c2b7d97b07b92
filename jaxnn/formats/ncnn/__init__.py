"""ncnn's dialect."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from jaxnn.core import Dialect, Feeds, Files, Graph, Job, Model
from jaxnn.errors import Error
from jaxnn.formats.ncnn import (
    caches,
    calling,
    comparison,
    forms,
    magnitudes,
    peepholes,
    preparation,
)
from jaxnn.formats.ncnn.emitter import NcnnEmitter
from jaxnn.formats.ncnn.precision import with_full_precision
from jaxnn.formats.ncnn.quantizer import NcnnQuantizer, blobs
from jaxnn.formats.ncnn.runtime import Ncnn
from jaxnn.formats.ncnn.splits import with_splits
from jaxnn.loaders import ncnn
from jaxnn.loaders.atomic import write_together
from jaxnn.loaders.ncnn import headers, hints, magic, releases, weights, wiring


def _as_written(model: Model) -> Model:
    return model if wiring.is_as_loaded(model[0]) else with_full_precision(*model)


class NcnnDialect(Dialect[Graph]):
    name, suffixes = "ncnn", ncnn.SUFFIXES
    channel_axis = 0
    form, with_form = staticmethod(forms.form), staticmethod(forms.with_form)
    quantizer, runtime, emitter = NcnnQuantizer(), Ncnn, NcnnEmitter
    magic, near_misses = magic.GRAPHS, magic.NEAR_MISSES
    peepholes = peepholes.PEEPHOLES
    caches: ClassVar[Any] = caches
    preparation = staticmethod(preparation.preparation)
    output_power = staticmethod(magnitudes.output_power)
    comparable = staticmethod(comparison.comparable)
    tensors = staticmethod(calling.tensors)
    completed = staticmethod(with_splits)
    hint = staticmethod(calling.hint)
    rearrange = staticmethod(calling.rearrange)
    read_weights = staticmethod(ncnn.read_weights)
    storage_name = staticmethod(weights.storage_name)
    shape_hints = staticmethod(hints.shapes)

    def check_feed(self, name: str, x: Any, *, batched: bool) -> None:
        if x.ndim == (1 if batched else 0):
            raise Error(f"input {name!r} needs an axis and some elements, but has shape {x.shape}")

    def call(self, graph: Graph, run: Callable[..., Any], feeds: Feeds, *_: Any) -> list[Any]:
        return run(blobs.as_run(graph, feeds), feeds)

    def complete_cut(self, whole: Graph, part: Graph) -> Graph:
        return replace(part, int8_inputs=whole.int8_blobs.intersection(part.inputs))

    def by_products(self, files: Collection[Path]) -> Collection[Path]:
        """pnnx leaves its own graph beside ncnn's, and ncnn2mem a binary twin of the text."""
        twins = [path.with_name(path.name + ".bin") for path in files]
        return [*twins, *(path for path in files if path.name.endswith(".pnnx.param"))]

    def read(self, path: Path, file: Path) -> tuple[Graph, None]:
        return ncnn.read_graph(Graph(str(path), self)), None

    def files(self, path: Path) -> list[Path]:
        return [path, ncnn.weights_path(path)]

    def check_destination(self, path: Path) -> None:
        twins, stored = ncnn.other_readers(path), ncnn.weights_path(path)
        if stored.exists() and (twins or not path.exists()):
            owner = twins[0].name if twins else "something else"
            raise Error(
                f"would overwrite {stored.name}, which belongs to {owner}: choose another name"
            )

    def serialize(self, model: Model, path: Path, storage: str | None, *, strict: bool) -> Files:
        graph, arrays = _as_written(model)
        files = ncnn.serialize(graph, arrays, path, storage, ncnn.guards(graph, path, storage))
        stored, twins = ncnn.weights_path(path), ncnn.other_readers(path)
        if stored.is_file() and stored.stat().st_size and (twins or not path.exists()):
            files[stored] = [new := b"".join(files[stored])]
            lines = ncnn.lines_of(path, b"".join(files[path]))
            if new != stored.read_bytes() and (
                strict or not path.exists() or not ncnn.has_layers(twins[0], lines)
            ):
                self.check_destination(path)
        return files

    def headers(self, model: Model, files: Files, path: Path) -> Files:
        stored = b"".join(files[ncnn.weights_path(path)])
        lines = ncnn.lines_of(path, b"".join(files[path]))
        guards = lines[len(releases.unguarded(lines)) :]
        sources = headers.serialize(_as_written(model)[0], stored, path, guards)
        return files | {ncnn.weights_path(path): [stored]} | sources

    def job(self, model: Model, blobs: Sequence[str], folder: Path, *, as_loaded: bool) -> Job:
        (graph, arrays), path = model, Path(model[0].source)
        keys: dict[str, str | int] = {name: name for name in graph.blobs}
        if not as_loaded:
            # Under the net's own names, which never repeat, and without rounding what was trained.
            path = folder / "net.param"
            write_together(ncnn.serialize(replace(graph, origin=None), arrays, path, "fp32"))
        elif not magic.is_binary(path):
            # By index, since a name may be repeated or not be Unicode.
            names = (name for node in graph.nodes for name in (*node.inputs, *node.outputs))
            keys = {name: index for index, name in enumerate(dict.fromkeys(names))}
        # Light mode frees blobs, and Winograd's convolution has ten times the rounding error.
        options = {"lightmode": False, "use_winograd_convolution": False}
        if graph.is_quantized:  # On x86, packed int8 depthwise layers use a reciprocal of 12 bits.
            options["use_packing_layout"] = False
        return Job(Ncnn.name, [path, ncnn.weights_path(path) if arrays else None], keys, options)


NCNN = NcnnDialect()
