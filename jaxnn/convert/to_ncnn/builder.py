"""An ncnn graph under construction, and the order in which it holds each TFLite tensor's axes."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.convert.tracing.expressions import Axes, arranged
from jaxnn.core import Builder, Graph, Shape
from jaxnn.errors import Error
from jaxnn.formats.ncnn.emitter.layers import sizes
from jaxnn.ops.ncnn import LAYER_TYPES, mat


def natural(shape: Shape) -> Axes:
    """TFLite's order, without the batch."""
    first = 1 if shape[:1] == (1,) and len(shape) > 1 else 0
    return tuple(range(first, len(shape))) or (-1,)


def channels_first(shape: Shape) -> Axes:
    if shape[0] != 1:
        raise Error("on a batch")
    return len(shape) - 1, *range(1, len(shape) - 1)


class LayoutBuilder(Builder):
    def __init__(self, empty: Graph, shapes: Mapping[str, Shape], reserved: Sequence[str]) -> None:
        super().__init__(empty)
        self.shapes, self.stem = dict(shapes), ""
        self.blocks: dict[str, Sequence[int]] = {}
        """For a tensor after SPACE_TO_BATCH_ND, which is held as one image, its block sizes."""
        self.public = {name: self.names.fresh(_token(name)) for name in dict.fromkeys(reserved)}
        self._held: dict[str, dict[Axes, str]] = {}

    def layers(
        self,
        kind: str,
        inputs: Sequence[str],
        outputs: int | list[str],
        stored: Any = None,
        **params: Any,
    ) -> Sequence[str]:
        """Adds a layer, with its parameters by name, and gives its blobs."""
        op, name = LAYER_TYPES[kind].of(**params), _token(f"{kind}_{self.stem}")
        if isinstance(outputs, int):
            return self.add(replace(op, num_outputs=outputs), *inputs, name=name, weights=stored)
        return self.add(op, *inputs, name=name, outputs=outputs, weights=stored)

    def layer(self, kind: str, *inputs: str, stored: Any = None, **params: Any) -> str:
        return self.layers(kind, inputs, 1, stored, **params)[0]

    def constant(self, array: np.ndarray) -> str:
        return self.layer("MemoryData", stored={"data": array}, **sizes(array.shape))

    def reshaped(self, blob: str, shape: Shape) -> str:
        """Cells that are in TFLite's order, as a tensor of a shape in its natural order."""
        return self.layer("Reshape", blob, **sizes(arranged(shape, natural(shape))))

    def hold(self, tensor: str, blob: str, axes: Axes) -> None:
        self._held[tensor] = {axes: blob}

    def held(self, tensor: str) -> tuple[str, Axes]:
        """The blob that was computed for a tensor, and its order."""
        axes, blob = next(iter(self._held[tensor].items()))
        return blob, axes

    def get(self, tensor: str, axes: Axes) -> str:
        """The tensor in an order. It is transposed only if elements have to move."""
        if axes not in self._held[tensor]:
            shape, (blob, own) = self.shapes[tensor], self.held(tensor)
            long = [[a for a in order if a >= 0 and shape[a] > 1] for order in (own, axes)]
            if long[0] == long[1]:
                blob = self.layer("Reshape", blob, **sizes(arranged(shape, axes)))
            else:
                if set(own) != set(axes):
                    own = (*(axis for axis in axes if axis not in long[0]), *long[0])
                    blob = self.layer("Reshape", blob, **sizes(arranged(shape, own)))
                orders = list(itertools.permutations(range(len(mat.axes(len(axes))))))
                blob = self.layer(
                    "Permute", blob, order_type=orders.index(tuple(map(own.index, axes)))
                )
            self._held[tensor][axes] = blob
        return self._held[tensor][axes]


def _token(name: str) -> str:
    """ncnn's names end at a space, and are short."""
    return re.sub(r"[^!-~]|=", "_", name.split(";")[0])[-100:] or "_"
