"""Adding TFLite operators to a graph, with their types, weights and free sizes."""

from abc import ABC
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.convert.tracing.emitter import Emitter
from jaxnn.convert.tracing.expressions import MOVES, Axes, Expr, arranged, constant
from jaxnn.core import Graph, Model, NetWeights, Node, Shape, Tensor, Weights
from jaxnn.errors import Error, require
from jaxnn.ops.tflite import OPERATORS


def ints(*values: Any) -> np.ndarray:
    return np.array(values, np.int32)


class Operators(Emitter, ABC):
    axes = range(6)

    def operator(
        self, kind: str, *operands: Any, shape: Shape, like: Tensor | None = None, **options: Any
    ) -> str:
        """Operands are blobs, or arrays in the file's order. `like` defaults to the first blob."""
        if len(shape) not in self.axes:
            raise Error(
                f"an array of shape {shape}, as operators take {self.axes[-1]} axes at most"
            )
        like = like or self._types[next(x for x in operands if isinstance(x, str))]
        return self.several(kind, operands, [Tensor(shape).with_encoding_of(like)], **options)[0]

    def several(
        self,
        kind: str,
        operands: Sequence[Any],
        results: Sequence[Tensor],
        inner: Weights | None = None,
        **options: Any,
    ) -> tuple[str, ...]:
        self.versions([kind, *(x for key, x in options.items() if key != "subgraphs")], None)
        operands = [
            self.following(x, is_shape=(kind, place) == ("RESHAPE", 1))
            for place, x in enumerate(operands)
        ]
        if kind == "RESHAPE" and not isinstance(operands[1], str):
            options["new_shape"] = tuple(operands[1].tolist())
        typed = [
            self._types[x] if isinstance(x, str) else np.asarray(x, order="C") for x in operands
        ]
        op = OPERATORS[kind].of(*typed, results=results, **options)
        weights = {w.name: operands[i].transpose(w.order) for i, w in zip(op.stored, op.weights())}
        inputs = (x for x in operands if isinstance(x, str))
        name = self.layer_name(kind)
        blobs = self.add(op, *inputs, name=name, weights={**weights, **(inner or {})})
        self._nodes[-1] = replace(
            self._nodes[-1], op=replace(op, results=self.typed(blobs, results))
        )
        return blobs

    def result(self, kind: str, layout: Sequence[int], *operands: Any, **options: Any) -> None:
        """Adds the operator that gives the current expression, in a layout."""
        y, layout = self.current, tuple(layout)
        self.hold(
            self.operator(
                kind,
                *operands,
                shape=arranged(y.shape, layout),
                like=Tensor((), y.dtype.name),
                **options,
            ),
            layout,
        )

    def natural(self, x: Expr) -> Axes:
        if x.ndim > 4 or len(x.long_axes) == 3:
            return *[-1] * (4 - len(x.long_axes)), *x.long_axes
        return tuple(range(x.ndim))

    def declare(self, name: str, x: Expr) -> str:
        self.typed([name], [Tensor(x.shape, x.dtype.name)])
        return name

    def stored(self, array: np.ndarray) -> np.ndarray:
        return array

    def reshaped(self, blob: Any, old: Shape, new: Shape) -> str:
        return blob if old == new else self.operator("RESHAPE", blob, ints(*new), shape=new)

    def transposed(self, blob: Any, shape: Shape, order: Axes) -> str:
        return self.operator("TRANSPOSE", blob, ints(*order), shape=arranged(shape, order))

    def copied(self, blob: Any, x: Expr) -> str:
        return self.operator(
            "RESHAPE",
            blob,
            ints(*x.shape),
            shape=x.shape,
            like=Tensor((), x.dtype.name),
        )

    def check(self, y: Expr) -> None:
        is_moved = y.kind in (*MOVES, "input", "cast", "concatenate", "gather", "part")
        require(
            y.dtype.name in ("float32", "int32", "bool")
            or (is_moved and y.dtype.name in ("uint8", "int8", "int16")),
            f"{y.kind} in {y.dtype}",
        )

    def adopted(self, node: Node) -> Node:
        """Its results go by the names that their blobs have now."""
        op: Any = node.op
        return replace(
            node, op=replace(op, results=tuple(replace(t, name=b"") for t in op.results))
        )

    def into_net(self, blob: Any, tensor: Tensor) -> str:
        blob = blob if isinstance(blob, str) else self.copied(blob, constant(blob))
        if (own := self._types[blob]).is_real != tensor.is_real or (
            not own.is_real and own.dtype != tensor.dtype
        ):
            blob = self.operator(
                "CAST", blob, shape=own.shape, like=Tensor(()) if tensor.is_real else tensor
            )
        return (
            self.operator("QUANTIZE", blob, shape=own.shape, like=tensor)
            if tensor.quantized
            else blob
        )

    def out_of_net(self, blob: str, tensor: Tensor) -> str:
        shape = self.current.shape
        self._types[blob] = replace(tensor, shape=shape)
        return (
            self.operator("DEQUANTIZE", blob, shape=shape, like=Tensor(()))
            if tensor.quantized
            else blob
        )

    def completed(self, graph: Graph, weights: NetWeights, shapes: Mapping[str, Shape]) -> Model:
        unread = (name for name in graph.inputs if not graph.consumers[name])
        return replace(graph, input_types=tuple((n, self._types[n]) for n in unread)), weights
