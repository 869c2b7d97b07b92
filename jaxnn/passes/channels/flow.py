"""How channels flow through a layer of each form.

Every channel that a kernel makes gets a number. Numbers that must be removed together are linked.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jaxnn.core import Op, Shape, forms, rules
from jaxnn.core.forms import Form
from jaxnn.errors import Error, require

FIXED = 0
"""The number of every channel that must stay."""
Ids = np.ndarray
Count = Callable[[Ids], int]
"""How many of some channels are left."""


class Channels(NamedTuple):
    """The one axis of a blob that can lose elements, and the number of each."""

    axis: int
    ids: Ids


class Summed(NamedTuple):
    """For a layer whose kernel `(*window, in / groups, out)` sums over its input's channels."""

    ids: Ids
    axis: int
    """Where the input has them. Along the last, they may also be the rows of a flattened blob."""
    takes_shift: bool
    """Whether its bias can stand in for a constant channel."""


@dataclass(frozen=True)
class Flow:
    outputs: Sequence[Channels | None]
    edit: Callable[[Count], Form] | None = None
    slices: Mapping[str, Mapping[int, Ids]] = field(default_factory=dict)
    """For each weight, the channels along some of its axes."""
    summed: Summed | None = None


@dataclass
class Links:
    count: int = FIXED + 1
    pairs: list[tuple[Ids, Ids]] = field(default_factory=list)

    def hold(self, channels: Channels | None) -> None:
        if channels:
            self.pairs.append((channels.ids, np.full_like(channels.ids, FIXED)))


@dataclass(frozen=True)
class Site:
    """What a rule knows of one layer. One that raises `Error` keeps all of the layer's channels."""

    links: Links
    op: Op
    inputs: Sequence[Channels | None]
    shapes: Sequence[Shape]
    results: Sequence[Shape]

    def fresh(self, count: int) -> Ids:
        self.links.count += count
        return np.arange(self.links.count - count, self.links.count)

    def link(self, first: Ids, *others: Ids) -> Ids:
        self.links.pairs.extend((first, each) for each in others)
        return first

    def along(self, channels: Channels | None, shape: Shape, axis: int) -> Ids:
        """The channels along an axis. Those along another are held."""
        if channels and channels.axis == axis % len(shape):
            return channels.ids
        self.links.hold(channels)
        return np.full(shape[axis], FIXED)

    def ids(self, axis: int) -> Ids:
        return self.along(self.inputs[0], self.shapes[0], axis)

    def moved(self, move: Callable[[Any], Any], index: int = 0) -> Channels | None:
        """An input's channels after a reshape or a transpose, if they can still be removed."""
        if not (channels := self.inputs[index]):
            return None
        shape = self.shapes[index]
        labels = move(np.broadcast_to(_on_axis(channels.ids, channels.axis, len(shape)), shape))
        longest_first = np.argsort(labels.shape)[::-1].tolist()
        spanned = [a for a in longest_first if (labels != labels.take([0], a)).any()]
        if spanned[1:] and math.prod(labels.shape[a] for a in spanned) != len(channels.ids):
            self.links.hold(channels)
            return None
        # Where they have been split among several axes, as for a shuffle, only the longest shrinks.
        axes = spanned or longest_first[:1] or [0]
        table = np.moveaxis(np.atleast_1d(labels), axes, range(len(axes)))
        while table.ndim > len(axes):
            table = table[..., 0]
        return Channels(axes[0], self.link(*table.reshape(len(table), -1).T))

    def reshaped(self, shape: Shape, index: int = 0) -> Channels | None:
        if shape == self.shapes[index]:
            return self.inputs[index]
        return self.moved(lambda x: x.reshape(shape), index)


def _on_axis(ids: Ids, axis: int, rank: int) -> Ids:
    return ids.reshape(-1, *[1] * (rank - 1 - axis))


def _unknown(_: Form, site: Site) -> Flow:
    raise Error("is not understood")


def _linear(form: forms.Linear, site: Site) -> Flow:
    *window, inputs, outputs = form.kernel
    require(form.plain and len(site.shapes) == 1, "is no plain convolution or dense layer")
    shape = site.shapes[0] if window else (math.prod(site.shapes[0]) // inputs, inputs)
    ids = site.along(site.reshaped(shape), shape, form.axis)
    require(len(ids) == inputs * form.groups, "takes its input for another shape")
    if inputs == 1 and form.groups > 1:  # It is depthwise, and loses whole groups.
        made, summed = ids.repeat(outputs // form.groups), None
        kernel = {-1: made}
    else:  # Every group loses the same places, so that all stay of one size.
        made = np.tile(site.fresh(outputs // form.groups), form.groups)
        kernel = {-2: site.link(*ids.reshape(form.groups, -1)), -1: made}
        summed = Summed(ids, form.axis, takes_shift=form.has_bias and not form.transposed)

    def edit(count: Count) -> Form:
        if summed:
            return replace(form, kernel=(*window, count(kernel[-2]), count(made)))
        return replace(form, kernel=(*window, 1, count(made)), groups=count(ids))

    slices = {"weight": kernel} | ({"bias": {-1: made}} if form.has_bias else {})
    return Flow([Channels(form.axis % len(site.results[0]), made)], edit, slices, summed)


def _each_channel(form: forms.Affine | forms.Window, site: Site) -> Flow:
    ids, rank = site.ids(form.axis), len(site.shapes[0])
    for index, shape in enumerate(site.shapes[1:], 1):
        if isinstance(form, forms.Affine):
            require(len(site.results) == 1, "gives its factors back")
            site.link(ids, site.along(site.reshaped((len(ids),), index), (len(ids),), 0))
        elif len(shape) == rank:  # It gives its height and width.
            site.along(site.inputs[index], shape, form.axis)
        else:
            site.links.hold(site.inputs[index])
    y = None if form.reads == 0 else Channels(form.axis % len(site.results[0]), ids)
    if form.channels < 2:
        return Flow([y])
    require(form.channels == len(ids), "has no entry for each channel")
    slices = {spec.name: {0: ids} for spec in site.op.weights()}
    return Flow([y], lambda count: replace(form, channels=count(ids)), slices)


def _elementwise(form: Form, site: Site) -> Flow:
    rank = len(site.results[0])
    shapes = [(1,) * (rank - len(shape)) + shape for shape in site.op.conform(*site.shapes)]
    inputs = [site.reshaped(shape, index) for index, shape in enumerate(shapes)]
    spanning = [x for x in inputs if x and len(x.ids) == site.results[0][x.axis]]
    if not spanning:
        for x in inputs:
            site.links.hold(x)
        return Flow([None] * len(site.results))
    axis = spanning[0].axis - rank
    each = [site.along(x, shape, axis) for x, shape in zip(inputs, shapes)]
    ids = site.link(*(ids for ids in each if len(ids) == len(spanning[0].ids)))
    outputs = [Channels(rank + axis, ids)] * len(site.results)
    if not isinstance(form, forms.Elementwise) or not form.stored:
        return Flow(outputs)
    wide = {name: x for name, x in form.stored.items() if len(x) >= -axis and x[axis] > 1}

    def edit(count: Count) -> Form:
        narrowed = {name: _with_entry(x, axis, count(ids)) for name, x in wide.items()}
        return replace(form, stored={**form.stored, **narrowed})

    return Flow(outputs, edit, {name: {axis: ids} for name in wide})


def _with_entry(values: Sequence[Any], index: int, value: Any) -> tuple[Any, ...]:
    return tuple(value if i == index % len(values) else x for i, x in enumerate(values))


def _constant(form: forms.Constant, site: Site) -> Flow:
    """A vector, or a blob of one element for each channel, goes with what it is combined with."""
    axis, size = form.axis % len(form.shape), math.prod(form.shape)
    require(1 < size == form.shape[axis], "is not one number for each channel")
    ids = site.fresh(size)

    def edit(count: Count) -> Form:
        return replace(form, shape=_with_entry(form.shape, axis, count(ids)))

    return Flow([Channels(axis, ids)], edit, {"data": {axis: ids}})


def _reshape(form: forms.Reshape, site: Site) -> Flow:
    require(len(site.shapes) == 1 and not form.computed, "computes its shape")
    if not (y := site.reshaped(site.results[0])) or not form.sizes:
        return Flow([y])
    x, result = site.inputs[0], site.results[0]
    require(x and len(form.sizes) == len(result), "has no size for each axis")
    copied = (result[axis] for axis, n in enumerate(form.sizes) if n == 0 and axis != y.axis)
    require(x and len(x.ids) not in copied, "may copy the number of channels to another axis")
    if form.sizes[y.axis] == -1:
        return Flow([y])
    return Flow([y], lambda n: replace(form, sizes=_with_entry(form.sizes, y.axis, n(y.ids))))


def _shuffle(form: forms.Shuffle, site: Site) -> Flow:
    """Each group must lose the same places, for the others to go where they went."""
    ids = site.ids(form.axis)
    groups = ids.reshape(-1, form.groups).T if form.interleaved else ids.reshape(form.groups, -1)
    places = site.link(*groups)
    if not form.to_pixels:
        places = (groups if form.interleaved else groups.T).ravel()
    return Flow([Channels(form.axis % len(site.results[0]), places)])


def _slice(form: forms.Slice, site: Site) -> Flow:
    if not (x := site.inputs[0]):
        require(not any(site.inputs), "takes a size from channels")
        return Flow([None])
    require(len({*map(len, (*site.shapes, *site.results))}) == 1, "changes the rank")
    if (part := form.index.get(x.axis)) is None:
        for other, shape in zip(site.inputs[1:], site.shapes[1:]):
            site.link(x.ids, site.along(other, shape, x.axis))
        return Flow([x])
    assert isinstance(part, slice)
    start, stop, step = part.indices(len(x.ids))
    require(step == 1 and not form.fixed, "cannot take other channels")

    def edit(count: Count) -> Form:
        moved = slice(count(x.ids[:start]), count(x.ids[:stop]))
        return replace(form, index={**form.index, x.axis: moved})

    return Flow([Channels(x.axis, x.ids[part])], edit)


def _split(form: forms.Split, site: Site) -> Flow:
    if not (x := site.inputs[0]) or x.axis != form.axis % len(site.shapes[0]):
        return Flow([x] * len(site.results))
    edges = np.cumsum([shape[x.axis] for shape in site.results])
    require(edges[-1] == len(x.ids), "leaves some channels out")
    parts = np.split(x.ids, edges[:-1])
    if form.equal:
        site.link(*parts)
    outputs = [Channels(x.axis, ids) for ids in parts]
    return Flow(outputs, lambda count: replace(form, sizes=tuple(map(count, parts))))


def _concat(form: forms.Concat, site: Site) -> Flow:
    require(len({*map(len, site.shapes)}) == 1, "joins blobs of several ranks")
    require(not any(site.op.weights()), "joins a stored blob")
    if not (first := next(filter(None, site.inputs), None)):
        return Flow([None])
    each = [site.along(x, shape, first.axis) for x, shape in zip(site.inputs, site.shapes)]
    is_along = first.axis == form.axis % len(site.shapes[0])
    return Flow([Channels(first.axis, np.concatenate(each) if is_along else site.link(*each))])


def _pad(form: forms.Pad, site: Site) -> Flow:
    """New channels at either end can go with what they are added to."""
    require(len(site.shapes) == 1, "computes its value")
    if not (x := site.inputs[0]) or not any(widths := form.widths[x.axis]):
        return Flow([x])
    require(form.constant and min(widths) >= 0, "mirrors, repeats or crops its channels")
    before, after = map(site.fresh, widths)

    def edit(count: Count) -> Form:
        return replace(form, widths=_with_entry(form.widths, x.axis, (count(before), count(after))))

    return Flow([Channels(x.axis, np.concatenate([before, x.ids, after]))], edit)


def _reduce(form: forms.Reduce, site: Site) -> Flow:
    if not (x := site.inputs[0]):
        return Flow([None])
    axes = {axis % len(site.shapes[0]) for axis in form.axes}
    require(x.axis not in axes, "combines its channels")
    is_kept = len(site.results[0]) == len(site.shapes[0])
    return Flow([Channels(x.axis if is_kept else x.axis - sum(a < x.axis for a in axes), x.ids)])


flow_of: Callable[[Form, Site], Flow] = rules(
    _unknown,
    {
        forms.Linear: _linear,
        forms.Affine | forms.Window: _each_channel,
        forms.Activation | forms.Elementwise: _elementwise,
        forms.Constant: _constant,
        forms.Reshape: _reshape,
        forms.Transpose: lambda form, site: Flow([site.moved(lambda x: x.transpose(form.order))]),
        forms.Shuffle: _shuffle,
        forms.Slice: _slice,
        forms.Split: _split,
        forms.Concat: _concat,
        forms.Pad: _pad,
        forms.Reduce: _reduce,
    },
)
