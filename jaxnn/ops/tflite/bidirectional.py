"""Recurrent layers that go through a sequence both ways."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxnn.errors import require
from jaxnn.ops.tflite.declaration import Operator
from jaxnn.ops.tflite.recurrent import KERNEL, UNIDIRECTIONAL_SEQUENCE_LSTM, Recurrent
from jaxnn.ops.tflite.simple_recurrent import UNIDIRECTIONAL_SEQUENCE_RNN


class Bidirectional(Recurrent, abstract=True):
    """Two layers of one direction, in floats.

    A second input is stacked on the first if it has weights. Otherwise the backward layer reads it.
    """

    one: ClassVar[Any]
    places: ClassVar[Sequence[Sequence[int]]]
    """For each direction, the positions of the operands that its layer takes."""
    second: ClassVar[int]
    stacked: ClassVar[Sequence[Mapping[int, int]]]
    """For each direction, from the position of a kernel to that of the second input's."""

    time_major: bool = False
    merge_outputs: bool = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.trained, cls.kernel_axes = {}, {}
        for side, places, stacked in zip(("forward", "backward"), cls.places, cls.stacked):
            for own, position in [*enumerate(places), *stacked.items()]:
                if own in cls.one.trained:
                    stem = side if position < cls.second else f"{side}_second"
                    cls.trained[position] = f"{stem}_{cls.one.trained[own]}"
                if own in cls.one.kernel_axes:
                    cls.kernel_axes[position] = cls.one.kernel_axes[own]

    @property
    def reads_second(self) -> bool:
        return True

    def _layer(self, side: int) -> Any:
        options = {name: getattr(self, name) for name in self.one.options()}
        operands = tuple(map(self.operand, self.places[side]))
        return self.one(operands=operands, results=self.results[:1], **options)

    def check(self) -> None:
        require(
            len(self.operands) > max(self.places[1]) and not self.is_integer,
            "needs both layers, in floats",
        )
        for side in (0, 1):
            self._layer(side).check()
        Operator.check(self)

    def compute(self, *operands: Any) -> tuple[Array, ...]:
        given = {index: x for index, x in enumerate(operands) if x is not None}
        time, results = int(not self.time_major), []
        for side, (places, stacked) in enumerate(zip(self.places, self.stacked)):
            xs: list[Any] = [given.get(position) for position in places]
            if extra := {
                own: given[position] for own, position in stacked.items() if position in given
            }:
                fits = self.second in given and given[self.second].shape[:-1] == given[0].shape[:-1]
                fits = fits and all(
                    xs[own] is not None and xs[own].shape[1:] == w.shape[1:]
                    for own, w in extra.items()
                )
                require(fits, "has a second input that does not fit")
                xs[0] = jnp.concatenate([given[0], given[self.second]], -1)
                xs = [jnp.concatenate([x, extra[i]]) if i in extra else x for i, x in enumerate(xs)]
            elif side and self.reads_second:
                xs[0] = given.get(self.second, xs[0])
            (layer := self._layer(side)).check_shapes(*xs)
            y, *states = layer.compute(jnp.flip(xs[0], time) if side else xs[0], *xs[1:])
            results.append((jnp.flip(y, time) if side else y, states))
        ys = [y for y, _ in results]
        require(ys[0].shape[:2] == ys[1].shape[:2], "has a second input that does not fit")
        return (
            *([jnp.concatenate(ys, -1)] if self.merge_outputs else ys),
            *results[0][1],
            *results[1][1],
        )


class BIDIRECTIONAL_SEQUENCE_LSTM(Bidirectional):
    one, second = UNIDIRECTIONAL_SEQUENCE_LSTM, 39
    places = (0, *range(1, 18), 35, 36), (0, *range(18, 35), 37, 38)
    stacked = tuple({KERNEL + i: first + i for i in range(4)} for first in (40, 44))

    cell_clip: float = 0.0
    proj_clip: float = 0.0


class BIDIRECTIONAL_SEQUENCE_RNN(Bidirectional):
    one, second = UNIDIRECTIONAL_SEQUENCE_RNN, 9
    places, stacked = ((0, 1, 2, 3, 4), (0, 5, 6, 7, 8)), ({1: 10}, {1: 11})

    @property
    def reads_second(self) -> bool:
        return self.time_major  # With the batch first, LiteRT overlooks it.
