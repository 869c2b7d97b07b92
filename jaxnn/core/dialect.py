"""What differs between file formats. A graph carries its dialect, and other code asks that."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from jaxnn.core.forms import Form
from jaxnn.core.node import Node
from jaxnn.core.op import Feeds, Op
from jaxnn.core.tensor import Tensor
from jaxnn.core.weights import NetWeights, Weights, WeightSpec
from jaxnn.errors import Error, require
from jaxnn.layers.shapes import Shape

G = TypeVar("G")
"""Always `Graph`. That holds a dialect, so this module cannot import it."""
Model = tuple[G, NetWeights]
Files = dict[Path, Iterable[bytes]]
Arrays = dict[str, np.ndarray]
_NO_INTEGERS = "is of a format that has no integers"


class Job(NamedTuple):
    """How to run a graph in its own runtime."""

    title: str
    files: Sequence[Path | None]
    keys: Mapping[str, str | int]
    """What the runtime calls each blob."""
    exact_options: Mapping[str, Any]
    """Those with which the runtime computes as its reference kernels do."""


class Memory(NamedTuple):
    """The RAM that a model needs to run, besides its weights."""

    bytes: int | None
    """It is None if a shape is not known."""
    name: str
    """What the figure is: "TFLite Micro arena" or "peak of live blobs"."""
    lacking: tuple[str, ...] = ()
    """The operators that TFLite Micro has no kernel for, such as "CONV_2D of uint8"."""


class QuantizationOptions(NamedTuple):
    """The arguments of `jaxnn.quantize`, with the layers that its patterns name."""

    method: str
    keep_float: Collection[str]
    table: Path | None
    scheme: str
    io_type: str


class Int8Rule(NamedTuple):
    """What a format asks of the scales around a layer in int8."""

    output: Literal["own", "kept", "joined"] | Tensor | None
    """A range of its own, its input's encoding, one that all inputs share, a prescribed one, or
    None if it does not give int8."""
    has_kernel: bool = False
    """Whether it gains from int8 even if its input must be converted."""


class Peepholes(NamedTuple):
    """What `optimize` knows of one format alone. A context is an `optimize.context.Context`."""

    is_idle: Callable[..., bool] = lambda op, node, context: False
    simpler: Sequence[Callable[..., Node | None]] = ()
    """Functions of an op, its node and a context, which may give a node to put there."""
    rank: Callable[..., int | None] = lambda op, *ranks: None
    """Of a layer's outputs, from those of its inputs. Many files declare no input shape."""
    in_float32: Callable[..., Node] = lambda node, names: node
    """Has the named weights of a node saved without rounding."""


def usual_power(op: Op, *powers: float) -> float:
    """A random kernel is scaled to give a mean square of 1, and other ops keep their input's."""
    return 1.0 if any(spec.fan_in for spec in op.weights()) else max(powers, default=1.0)


class Quantizer(Generic[G]):
    """The back end of `quantization/` for one format. This one suits a format of floats alone."""

    def is_quantized(self, op: Op) -> bool:
        return False

    def float_op(self, op: Op) -> Op:
        """The op in floats and without names, so that like layers are equal."""
        return op

    def dequantize(self, graph: G, weights: NetWeights) -> Model[G]:
        return graph, weights

    def calibrate_head(
        self, new: Model[G], old: NetWeights, heads: Collection[str], samples: Iterable[Feeds]
    ) -> Model[G]:
        """Sets the scales around the layers that `replace_head` gave new outputs."""
        return new

    def int8_blobs(self, graph: G) -> frozenset[str]:
        return frozenset()

    def tie_scales(self, graph: G, weights: NetWeights) -> NetWeights:
        """The same weights, of which those that must stay equal share a gradient."""
        return weights

    def blob_scales(self, graph: G) -> dict[str, float]:
        """Those that the graph holds and that may train, each by the first layer that gives it."""
        return {}

    def with_blob_scales(self, graph: G, changes: Mapping[str, tuple[float, float]]) -> G:
        """`changes` has an old and a new scale for the results of some layers."""
        return graph

    def rounds(self, op: Op) -> bool:
        """Whether it differs from its float form, if only in its stored weights."""
        return self.is_quantized(op)

    def rule(self, op: Op) -> Int8Rule | None:
        """For the plan of quantisation. It is None for an op that has no int8 form."""
        return None

    def can_keep_float(self, op: Op) -> bool:
        """Whether a user can mean it by `keep_float`."""
        return any(op.weights())

    def check_options(self, options: QuantizationOptions) -> None:
        raise Error(_NO_INTEGERS)

    def quantize(
        self, model: Model[G], samples: Iterator[Feeds] | None, options: QuantizationOptions
    ) -> Model[G]:
        raise Error(_NO_INTEGERS)

    def write_table(self, graph: G, weights: NetWeights, path: Path) -> None:
        raise Error("tables of scales are for ncnn only")

    def is_table(self, path: Path) -> bool:
        """Whether `write_table` may replace a file."""
        return False

    def needs_baking(self, graph: G) -> bool:
        """Whether an input of integers cannot be the pixels, unless layers preprocess them."""
        return False

    def separate(self, graph: G, weights: NetWeights) -> tuple[Model[G], Model[G]]:
        """The int8 model with floats between its layers, and its twin without any rounding."""
        raise Error(_NO_INTEGERS)


@dataclass(frozen=True, repr=False)
class Dialect(Generic[G]):
    """Each format has a subclass in `formats/`."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()
    source_suffixes: ClassVar[tuple[str, ...]] = ()
    """Those under which `convert` writes only what `headers` adds."""
    batch_shape: ClassVar[Shape] = ()
    """What a declared shape has before that of one sample."""
    channel_axis: ClassVar[int] = -1
    """Where its convolutions have their channels."""
    computes_sizes: ClassVar[bool] = False
    """Whether some blobs are the sizes of others, and so must be constants while JAX traces."""
    takes_empty: ClassVar[bool] = False
    """Whether an input may have no elements."""
    quantizer: ClassVar[Quantizer] = Quantizer()
    peepholes: ClassVar[Peepholes] = Peepholes()
    caches: ClassVar[Any] = None
    """The module that runs its attention layers with caches of a fixed capacity."""
    runtime: ClassVar[Any]
    """Its subclass of `inspection.runtimes.Runtime`."""
    emitter: ClassVar[Any]
    """Its subclass of `convert.tracing.emitter.Emitter`."""
    magic: ClassVar[Mapping[bytes, str]] = {}
    """Regular expressions for how its files begin, and what a message calls each such file."""
    near_misses: ClassVar[Mapping[bytes, str]] = {}
    """The same for files that users take for its models, each with what to do instead."""
    holds_description: ClassVar[bool] = False
    """Whether its files have a place for a model's task and preprocessing."""

    def __repr__(self) -> str:
        return self.name

    # Calling

    def tensors(self, graph: G) -> Mapping[str, Tensor]:
        return {}

    def check_feed(self, name: str, x: Any, *, batched: bool) -> None:
        require(not batched, "only ncnn has a batch axis of its own: pass the array itself")

    def call(
        self, graph: G, run: Callable[..., Any], feeds: Feeds, names: Sequence[str], dtype: Any
    ) -> list[Any]:
        """Calls `run(graph, feeds)` by the format's conventions for batches and integers."""
        return run(graph, feeds)

    def deciding(self, node: Node) -> Sequence[str]:
        """The inputs whose values may decide a layer's shapes, or which of its branches runs."""
        return ()

    def hint(self, graph: G, feeds: Feeds, names: Sequence[str]) -> str:
        """The end of a message about feeds that a layer refuses."""
        return ""

    def rearrange(self, graph: G, given: Arrays) -> Arrays:
        """One sample from another framework, in the order and number of axes that a graph takes."""
        return given

    def whole_shape(self, graph: G, name: str, shape: Shape) -> Shape:
        """A shape that a user gives for one sample of an input, as the layers get it."""
        return shape

    def is_channels_first(self, graph: G, name: str) -> bool:
        """For an image that is an input or an output."""
        return self.channel_axis >= 0

    def conventions(self, graph: G) -> dict[str, Any]:
        """The `mean` and the `norm` that a model without metadata usually has."""
        return {}

    def with_state(self, graph: G) -> G:
        """The graph with a blob, and an entry in `state`, for all that its layers keep."""
        return graph

    def needs_state(self, op: Op) -> bool:
        """Whether an op is of no use unless it remembers earlier calls."""
        return False

    # Building

    def form(self, op: Op, *shapes: Shape) -> Form:
        """What an op does. The shapes of its inputs, if they are given, may tell more."""
        return Form()

    def with_form(self, op: Op, new: Form) -> Op:
        """The op with a changed form, and without what it noted of the sizes of its blobs.

        Raises:
            Error: The format cannot fuse the form's activation into this op.
        """
        return op

    def complete_cut(self, whole: G, part: G) -> G:
        """Tells a part what the whole knew of the blobs that have become its inputs."""
        return part

    def propagate_types(self, graph: G, changed: Mapping[str, Tensor] = {}) -> G:
        """Tells each op the types of its inputs, after their producers or some blobs changed."""
        return graph

    def completed(self, graph: G, weights: NetWeights) -> Model[G]:
        """With the layers that the runtime needs where a blob has several consumers."""
        return graph, weights

    def output_power(self, op: Op, /, *powers: float) -> float:
        """With random weights, about what mean square the output has, given those of the inputs."""
        return usual_power(op, *powers)

    def preparation(self, op: Op, /, *shapes: Shape) -> Callable[[Weights], Weights] | None:
        """A hashable function that `compile` applies once to an op's weights, for some inputs."""
        return None

    # Files

    def is_model(self, path: Path) -> bool:
        """Whether a file that has one of its `magic` beginnings is meant as a model."""
        return True

    def by_products(self, files: Collection[Path]) -> Collection[Path]:
        """Those files of a folder that its tools leave beside a model, and that look like one."""
        return ()

    def read(self, path: Path, file: Path) -> tuple[G, NetWeights | None]:
        """The graph, and the weights if they are in the same file. `path` may be in a bundle."""
        raise Error(f"{self} files cannot be read")

    def read_weights(self, graph: G, given: Path | None) -> Model[G]:
        """For a format that has them in a file of their own."""
        raise NotImplementedError

    def files(self, path: Path) -> list[Path]:
        """The files that make up a model of this name."""
        return [path]

    def check_destination(self, path: Path) -> None:
        """Refuses a name under which new weights would harm another model."""

    def serialize(self, model: Model[G], path: Path, storage: str | None, *, strict: bool) -> Files:
        """The content of each file.

        It refuses to replace weights that another graph reads. Without `strict`, it allows that if
        the other graph has the same layers, as `a.param` and `a.param.bin` do.
        """
        raise Error(f"{self} files cannot be written")

    def joined(self, entries: Mapping[str, Model[G]]) -> Model[G]:
        """One model with an entry point of each name, which share the weights that are equal."""
        raise Error(f"{self} has no signatures: export each function by itself")

    def main_entry(self, graph: G) -> G:
        """The entry point that `load` gives for the graph's file."""
        return graph

    def holds_labels(self, graph: G, files: Files) -> bool:
        """Whether the files that `serialize` gave have the graph's labels inside."""
        return False

    def headers(self, model: Model[G], files: Files, path: Path) -> Files:
        """The same files, and the C++ source that embeds them."""
        raise Error("headers are written for ncnn and TFLite only")

    def storage_name(self, node: Node, spec: WeightSpec) -> str | None:
        """Such as "fp16", or None if it is not known."""
        return None

    def shape_hints(self, graph: G) -> dict[str, Shape]:
        """The shapes of blobs that the file records, but that nothing enforces."""
        return {}

    def memory(self, graph: G, shapes: Mapping[str, Shape]) -> Memory | None:
        """For a format with a runtime whose plan of memory is known."""
        return None

    def comparable(
        self, node: Node, ours: np.ndarray, theirs: np.ndarray, blobs: Arrays
    ) -> tuple[np.ndarray, np.ndarray]:
        """Two versions of a node's output, without what the runtime leaves undefined.

        `blobs` has our version of the node's other outputs.
        """
        return ours, theirs

    def job(self, model: Model[G], blobs: Sequence[str], folder: Path, *, as_loaded: bool) -> Job:
        """Writes to `folder` what the runtime needs to give some blobs."""
        raise Error(f"{self} has no runtime")
