"""How channels flow through a layer, and the rules that both formats share.

Every channel that a kernel makes gets a number. Numbers that must be removed together are linked.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jaxnn.core import Op, Shape
from jaxnn.errors import require

FIXED = 0
"""The number of every channel that must stay."""
Ids = np.ndarray
Count = Callable[[Ids], int]
"""How many of some channels are left."""


class Channels(NamedTuple):
    """The one axis of a blob that can lose elements, and the number of each."""

    axis: int
    ids: Ids


class Reading(NamedTuple):
    """For a layer whose kernel `(*window, in / groups, out)` sums over its input's channels."""

    ids: Ids
    is_first: bool
    """Whether they are on the input's first axis. Otherwise its rows have one of each."""
    takes_shift: bool
    """Whether its bias can stand in for a constant channel."""


@dataclass(frozen=True)
class Flow:
    outputs: Sequence[Channels | None]
    edit: Callable[[Count], Op] | None = None
    slices: Mapping[str, Mapping[int, Ids]] = field(default_factory=dict)
    """For each weight, the channels along some of its axes."""
    reading: Reading | None = None


@dataclass
class Links:
    count: int = FIXED + 1
    pairs: list[tuple[Ids, Ids]] = field(default_factory=list)


@dataclass(frozen=True)
class Site:
    """What a rule knows of one layer. One that raises `Error` keeps all of the layer's channels."""

    links: Links
    inputs: Sequence[Channels | None]
    shapes: Sequence[Shape]
    results: Sequence[Shape]

    def fresh(self, count: int) -> Ids:
        self.links.count += count
        return np.arange(self.links.count - count, self.links.count)

    def link(self, first: Ids, *others: Ids) -> Ids:
        self.links.pairs.extend((first, each) for each in others)
        return first

    def hold(self, channels: Channels | None) -> None:
        if channels:
            self.link(channels.ids, np.full_like(channels.ids, FIXED))

    def along(self, channels: Channels | None, shape: Shape, axis: int) -> Ids:
        """The channels along an axis. Those along another are held."""
        if channels and channels.axis == axis % len(shape):
            return channels.ids
        self.hold(channels)
        return np.full(shape[axis], FIXED)

    def ids(self, axis: int) -> Ids:
        return self.along(self.inputs[0], self.shapes[0], axis)

    def moved(self, move: Callable[[Any], Any], index: int = 0) -> Channels | None:
        """An input's channels after a reshape or a transpose, if they still lie along one axis."""
        if not (channels := self.inputs[index]):
            return None
        shape = self.shapes[index]
        labels = move(np.broadcast_to(_on_axis(channels.ids, channels.axis, len(shape)), shape))
        for axis in np.argsort(labels.shape)[::-1].tolist():
            ids = np.moveaxis(labels, axis, 0)[(slice(None), *[0] * (labels.ndim - 1))]
            if (labels == _on_axis(ids, axis, labels.ndim)).all():
                return Channels(axis, ids)
        self.hold(channels)
        return None

    def reshaped(self, shape: Shape, index: int = 0) -> Channels | None:
        if shape == self.shapes[index]:
            return self.inputs[index]
        return self.moved(lambda x: x.reshape(shape), index)


def _on_axis(ids: Ids, axis: int, rank: int) -> Ids:
    return ids.reshape(-1, *[1] * (rank - 1 - axis))


def same(_: Op, site: Site) -> Flow:
    """For a layer that treats each element on its own, or hands its input on."""
    return Flow([site.inputs[0]] * len(site.results))


def within_channels(site: Site, axis: int) -> Flow:
    """For a layer that works on each channel alone, and leaves them first or last."""
    return Flow([Channels(axis % len(site.results[0]), site.ids(axis))])


def filtered(
    site: Site, ids: Ids, axis: int, kernel: Shape, *, has_bias: bool, spreads: bool = False
) -> Flow:
    """For a dense layer, a convolution or a deconvolution, whose outputs are along `axis`."""
    groups, outputs = len(ids) // kernel[-2], kernel[-1]
    if kernel[-2] == 1 and groups > 1:
        made = ids.repeat(outputs // groups)
        slices, reading = {"weight": {-1: made}}, None
    else:  # Every group loses the same places, so that all stay of one size.
        made = np.tile(site.fresh(outputs // groups), groups)
        slices = {"weight": {-2: site.link(*ids.reshape(groups, -1)), -1: made}}
        reading = Reading(ids, is_first=axis == 0, takes_shift=has_bias and not spreads)
    slices |= {"bias": {-1: made}} if has_bias else {}
    return Flow([Channels(axis % len(site.results[0]), made)], None, slices, reading)


def broadcast(site: Site, shapes: Sequence[Shape]) -> Channels | None:
    """For element-wise arithmetic on inputs that are given these shapes, of one rank."""
    inputs = [site.reshaped(shape, index) for index, shape in enumerate(shapes)]
    spanning = [x for x in inputs if x and len(x.ids) == site.results[0][x.axis]]
    if not spanning:
        for x in inputs:
            site.hold(x)
        return None
    axis = spanning[0].axis
    each = [site.along(x, shape, axis) for x, shape in zip(inputs, shapes)]
    return Channels(axis, site.link(*(ids for ids in each if len(ids) == len(spanning[0].ids))))


def joined(site: Site, axis: int) -> Channels | None:
    require(len({len(shape) for shape in site.shapes}) == 1, "joins blobs of several ranks")
    if not (first := next(filter(None, site.inputs), None)):
        return None
    each = [site.along(x, shape, first.axis) for x, shape in zip(site.inputs, site.shapes)]
    is_along = first.axis == axis % len(site.shapes[0])
    return Channels(first.axis, np.concatenate(each) if is_along else site.link(*each))


def parts(site: Site, axis: int) -> list[Channels | None]:
    """For a layer that splits the whole of an axis among its outputs."""
    if not (x := site.inputs[0]) or x.axis != axis % len(site.shapes[0]):
        return [x] * len(site.results)
    edges = np.cumsum([shape[x.axis] for shape in site.results])
    require(edges[-1] == len(x.ids), "leaves some channels out")
    return [Channels(x.axis, ids) for ids in np.split(x.ids, edges[:-1])]


def padded(site: Site, x: Channels, before: int, after: int) -> tuple[Any, ...]:
    """The channels, and those at each end, which can go with what they are added to."""
    require(min(before, after) >= 0, "crops its channels")
    first, last = site.fresh(before), site.fresh(after)
    return Channels(x.axis, np.concatenate([first, x.ids, last])), first, last


def reduced(site: Site, axes: Sequence[int]) -> Flow:
    if not (x := site.inputs[0]):
        return Flow([None])
    require(x.axis not in axes, "combines its channels")
    is_kept = len(site.results[0]) == len(site.shapes[0])
    return Flow([Channels(x.axis - (not is_kept) * sum(a < x.axis for a in axes), x.ids)])
