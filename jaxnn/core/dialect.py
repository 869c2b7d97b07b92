"""What differs between file formats. A graph carries its dialect, and other code asks that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxnn.core.forms import Form
from jaxnn.core.graph import Feeds, Graph, Model, Node
from jaxnn.core.op import Op
from jaxnn.core.tensor import Tensor
from jaxnn.core.weights import NetWeights, WeightSpec
from jaxnn.errors import Error
from jaxnn.layers.shapes import Shape

Files = dict[Path, Iterable[bytes]]
Arrays = dict[str, np.ndarray]


class Job(NamedTuple):
    """How to run a graph in its own runtime."""

    title: str
    files: Sequence[Path | None]
    keys: Mapping[str, str | int]
    """What the runtime calls each blob."""
    exact_options: Mapping[str, Any]
    """Those with which the runtime computes as its reference kernels do."""


class QuantizationOptions(NamedTuple):
    """The arguments of `jaxnn.quantize`, with the layers that its patterns name."""

    method: str
    keep_float: Collection[str]
    table: Path | None
    scheme: str
    io_type: str


class Quantizer(ABC):
    """The back end of `quantization/` for one format."""

    @abstractmethod
    def is_quantized(self, op: Op) -> bool: ...

    @abstractmethod
    def float_op(self, op: Op) -> Op:
        """The op in floats and without names, so that like layers are equal."""

    @abstractmethod
    def dequantize(self, graph: Graph, weights: NetWeights) -> Model: ...

    @abstractmethod
    def calibrate_head(
        self, new: Model, old: NetWeights, heads: Collection[str], samples: Iterable[Feeds]
    ) -> Model:
        """Sets the scales around the layers that `replace_head` gave new outputs."""

    def int8_blobs(self, graph: Graph) -> frozenset[str]:
        return frozenset()

    def tie_scales(self, graph: Graph, weights: NetWeights) -> NetWeights:
        """The same weights, of which those that must stay equal share a gradient."""
        return weights

    def rounds(self, op: Op) -> bool:
        """Whether it differs from its float form, if only in its stored weights."""
        return self.is_quantized(op)

    def can_keep_float(self, op: Op) -> bool:
        """Whether a user can mean it by `keep_float`."""
        return any(op.weights())

    @abstractmethod
    def check_options(self, options: QuantizationOptions) -> None: ...

    @abstractmethod
    def quantize(
        self, model: Model, samples: Iterator[Feeds] | None, options: QuantizationOptions
    ) -> Model: ...

    def write_table(self, graph: Graph, weights: NetWeights, path: Path) -> None:
        raise Error("tables of scales are for ncnn only")

    @abstractmethod
    def separate(self, graph: Graph, weights: NetWeights) -> tuple[Model, Model]:
        """The int8 model with floats between its layers, and its twin without any rounding."""


@dataclass(frozen=True, repr=False)
class Dialect(ABC):
    """Each format has a subclass in `formats/`."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    batch_shape: ClassVar[Shape] = ()
    """What a declared shape has before that of one sample."""
    channel_axis: ClassVar[int] = -1
    """Where its convolutions have their channels."""
    computes_sizes: ClassVar[bool] = False
    """Whether some blobs are the sizes of others, and so must be constants while JAX traces."""
    quantizer: ClassVar[Quantizer]
    runtime: ClassVar[Any]
    """Its class in `inspection.runtimes`."""

    def __repr__(self) -> str:
        return self.name

    # Calling

    @abstractmethod
    def tensors(self, graph: Graph) -> Mapping[str, Tensor]: ...

    @abstractmethod
    def check_feed(self, name: str, x: Any, *, batched: bool) -> None: ...

    @abstractmethod
    def call(
        self, graph: Graph, run: Callable[..., Any], feeds: Feeds, names: Sequence[str], dtype: Any
    ) -> list[Any]:
        """Calls `run(graph, feeds)` by the format's conventions for batches and integers."""

    @abstractmethod
    def hint(self, graph: Graph, feeds: Feeds, names: Sequence[str]) -> str:
        """The end of a message about feeds that a layer refuses."""

    @abstractmethod
    def rearrange(self, graph: Graph, given: Arrays) -> Arrays:
        """One sample from another framework, in the order and number of axes that a graph takes."""

    def whole_shape(self, graph: Graph, name: str, shape: Shape) -> Shape:
        """A shape that a user gives for one sample of an input, as the layers get it."""
        return shape

    @abstractmethod
    def is_channels_first(self, graph: Graph, name: str) -> bool:
        """For an image that is an input or an output."""

    def conventions(self, graph: Graph) -> dict[str, Any]:
        """The `mean` and the `norm` that a model without metadata usually has."""
        return {}

    def with_state(self, graph: Graph) -> Graph:
        """The graph with a blob, and an entry in `state`, for all that its layers keep."""
        return graph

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

    @abstractmethod
    def complete_cut(self, whole: Graph, part: Graph) -> Graph:
        """Tells a part what the whole knew of the blobs that have become its inputs."""

    def propagate_types(self, graph: Graph, changed: Mapping[str, Tensor] = {}) -> Graph:
        """Tells each op the types of its inputs, after their producers or some blobs changed."""
        return graph

    def completed(self, graph: Graph, weights: NetWeights) -> Model:
        """With the layers that the runtime needs where a blob has several consumers."""
        return graph, weights

    # Files

    @abstractmethod
    def read(self, path: Path, file: Path) -> tuple[Graph, NetWeights | None]:
        """The graph, and the weights if they are in the same file. `path` may be in a bundle."""

    def read_weights(self, graph: Graph, given: Path | None) -> Model:
        """For a format that has them in a file of their own."""
        raise NotImplementedError

    def files(self, path: Path) -> list[Path]:
        """The files that make up a model of this name."""
        return [path]

    def check_destination(self, path: Path) -> None:  # noqa: B027
        """Refuses a name under which new weights would harm another model."""

    @abstractmethod
    def serialize(self, model: Model, path: Path, storage: str | None, *, strict: bool) -> Files:
        """What to write, labels included. `strict` spares even a twin of the model itself."""

    def headers(self, model: Model, files: Files, path: Path) -> Files:
        """The same files, and the C++ headers that embed them."""
        raise Error("headers are written for ncnn only")

    @abstractmethod
    def storage_name(self, node: Node, spec: WeightSpec) -> str | None:
        """Such as "fp16", or None if it is not known."""

    def shape_hints(self, graph: Graph) -> dict[str, Shape]:
        """The shapes of blobs that the file records, but that nothing enforces."""
        return {}

    @abstractmethod
    def job(self, model: Model, blobs: Sequence[str], folder: Path, *, as_loaded: bool) -> Job:
        """Writes to `folder` what the runtime needs to give some blobs."""
