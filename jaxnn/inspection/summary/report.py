"""What a summary holds, and how it reads."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxnn.core import Memory, Shape
from jaxnn.inspection import tables

_HEADER = "Type", "Input", "Output", "Parameters", "Storage", "FLOPs", "Layer -> blobs"
_NUMBERS = 3, 5
_UNKNOWN = "?"
_NOT_TRACED = Memory(None, "")


@dataclass(frozen=True)
class WeightSummary:
    name: str
    shape: Shape
    storage: str | None
    trainable: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class LayerSummary:
    name: str
    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    input_shapes: tuple[Shape | None, ...]
    output_shapes: tuple[Shape | None, ...]
    weights: tuple[WeightSummary, ...]
    flops: int | None = None
    problem: str | None = None
    """Why it cannot run, at all or at the shapes that the file declares."""

    @property
    def parameters(self) -> int:
        return sum(weight.size for weight in self.weights)

    @property
    def storage(self) -> str | None:
        """That of its largest weight."""
        return max(self.weights, key=lambda weight: weight.size).storage if self.weights else None


@dataclass(frozen=True, repr=False)
class Summary:
    """What `net.summary` gives. It prints as a table. Whatever cannot be known is None.

    Attributes:
        inputs: The shape of each input blob, by name. Likewise `outputs`.
        memory: The RAM that the model needs besides its weights. It has `bytes`, a `name` for that
            figure, and as `lacking` the operators that TFLite Micro has no kernel for.
    """

    source: str
    inputs: Mapping[str, Shape | None]
    outputs: Mapping[str, Shape | None]
    labels: tuple[str, ...]
    layers: tuple[LayerSummary, ...]
    signatures: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    memory: Memory = _NOT_TRACED

    @property
    def parameters(self) -> int:
        """All stored numbers, trainable or not."""
        return sum(layer.parameters for layer in self.layers)

    @property
    def flops(self) -> int | None:
        """Two for each multiply-add of the convolutions and matrix products, for one sample."""
        known = [layer.flops for layer in self.layers if layer.flops is not None]
        return sum(known) if len(known) == len(self.layers) else None

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data, for JSON."""
        layers = [
            vars(layer)
            | {"parameters": layer.parameters, "storage": layer.storage}
            | {"weights": [dict(vars(weight)) for weight in layer.weights]}
            for layer in self.layers
        ]
        totals = {"parameters": self.parameters, "flops": self.flops}
        return vars(self) | totals | {"layers": layers, "memory": self.memory._asdict()}

    def __repr__(self) -> str:
        rows = [_HEADER, *map(_row, self.layers)]
        return f"{tables.as_text(rows, _NUMBERS)}\n\n{tables.as_text(_totals(self))}"

    def _repr_html_(self) -> str:
        layers = tables.as_html(map(_row, self.layers), _NUMBERS, _HEADER)
        return layers + tables.as_html(_totals(self))


def overview(summary: Summary) -> Iterator[tables.Row]:
    """A few lines about the whole model, none of which needs the shapes of the layers."""
    yield "Model", summary.source
    for title, blobs in ("Inputs", summary.inputs), ("Outputs", summary.outputs):
        yield title, _some((f"{n} ({_shape(s)})" if s else n for n, s in blobs.items()), 6)
    for title, names in ("Signatures", summary.signatures), ("Variables", summary.variables):
        if names:
            yield title, _some(names, 12)
    if summary.labels:
        yield "Labels", f"{len(summary.labels):,}: {_some(summary.labels, 3, '; ')}"
    types = Counter(layer.type for layer in summary.layers).most_common()
    yield "Layers", f"{len(summary.layers):,}: {_some((f'{n:,} {kind}' for kind, n in types), 5)}"
    stored, trainable = Counter[str](), 0
    for weight in (weight for layer in summary.layers for weight in layer.weights):
        stored[weight.storage or "not read"] += weight.size
        trainable += weight.size * weight.trainable
    share = "" if trainable == summary.parameters else f", of which {trainable:,} are trainable"
    yield "Parameters", f"{summary.parameters:,}{share}"
    if stored:
        yield "Storage", ", ".join(f"{count:,} {name}" for name, count in stored.most_common())


def _totals(summary: Summary) -> Iterator[tables.Row]:
    yield from overview(summary)
    known = sum(layer.flops or 0 for layer in summary.layers)
    amount = f"{_amount(known)} ({_amount(known // 2)} multiply-adds)"
    if summary.flops is None:
        amount = f"at least {amount}" if known else "unknown"
    missing = [name for name, shape in summary.inputs.items() if shape is None]
    yield "FLOPs", f"{amount}, without a shape for {_some(missing, 6)}" if missing else amount
    size, name, lacking = summary.memory
    yield "RAM", "unknown" if size is None else f"{size:,} bytes ({name})"
    if lacking:
        yield "Lacking", f"TFLite Micro has no {_some(lacking, 12, '; ')}"
    problems: dict[tuple[str, str], list[str]] = {}
    for layer in summary.layers:
        if layer.problem:
            problems.setdefault((layer.type, layer.problem), []).append(layer.name)
    for (kind, problem), names in problems.items():
        yield "Problem", f"{_some(names, 3)} ({kind}) {problem}"


def _row(layer: LayerSummary) -> tables.Row:
    blobs = "" if layer.outputs == (layer.name,) else f" -> {_some(layer.outputs, 1)}"
    return (
        layer.type,
        _some(map(_shape, layer.input_shapes), 2),
        _some(dict.fromkeys(map(_shape, layer.output_shapes)), 2),  # A Split's are all alike.
        f"{layer.parameters:,}" if layer.weights else "",
        (layer.storage or _UNKNOWN) if layer.weights else "",
        _UNKNOWN if layer.flops is None else _amount(layer.flops) if layer.flops else "",
        layer.name + blobs,
    )


def _shape(shape: Shape | None) -> str:
    return _UNKNOWN if shape is None else "x".join(map(str, shape)) or "scalar"


def _some(items: Iterable[str], most: int, separator: str = ", ") -> str:
    every = list(items)
    return separator.join(every[:most]) + (f" +{len(every) - most:,}" if every[most:] else "")


def _amount(count: int) -> str:
    """
    >>> _amount(960), _amount(999_999), _amount(1_814_073_344)
    ('960', '1 M', '1.81 G')
    """
    rounded = float(f"{count:.3g}")
    power = min((len(f"{rounded:.0f}") - 1) // 3, 4)
    return f"{rounded / 1000**power:g} {' kMGT'[power]}".rstrip()
