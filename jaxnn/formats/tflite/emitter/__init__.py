"""Expressions as TFLite operators, with the batch first and four axes or fewer where possible."""

import itertools
from typing import Any

import numpy as np

from jaxnn.convert.tracing.expressions import COMPARISONS, Axes, Expr, arranged, constant
from jaxnn.core import Tensor
from jaxnn.errors import require
from jaxnn.formats.tflite.emitter import lowering
from jaxnn.formats.tflite.emitter.control_flow import ControlFlow
from jaxnn.formats.tflite.emitter.operators import ints
from jaxnn.ops.tflite import OPERATORS
from jaxnn.ops.tflite.convolution import SAME, VALID

_ELEMENTWISE = {
    **{"max": "MAXIMUM", "min": "MINIMUM", "select": "SELECT_V2", "eq": "EQUAL", "ne": "NOT_EQUAL"},
    **{"gt": "GREATER", "ge": "GREATER_EQUAL", "lt": "LESS", "le": "LESS_EQUAL"},
    **{"and": "LOGICAL_AND", "or": "LOGICAL_OR", "not": "LOGICAL_NOT"},
}
_ON_INTEGERS = {"add", "sub", "mul", "div", "floor_mod", "neg", "abs", "max", "min", "select"}
_ON_INTEGERS |= {"cast", *COMPARISONS}


def _geometry(y: Expr) -> dict[str, Any]:
    options = {f"stride_{axis}": int(n) for axis, n in zip("whd", y["stride"][::-1])}
    if y.kind == "convolution":
        options |= {
            f"dilation_{axis}_factor": int(n) for axis, n in zip("whd", y["dilation"][::-1])
        }
    return options | {"padding": SAME if np.any(y["padding"]) else VALID}


class TfliteEmitter(ControlFlow):
    patterns, lowerings = lowering.PATTERNS, lowering.LOWERINGS

    def _operand(self, x: Expr, layout: Axes) -> Any:
        """A constant has no more axes than it needs, which is how the GPU delegate wants it."""
        if not x.is_constant:
            return self.get(x, layout)
        array = self.get(x, layout)
        return array.reshape(list(itertools.dropwhile(lambda size: size == 1, array.shape)))

    def emit_elementwise(self, y: Expr, *xs: Expr) -> None:
        kind = _ELEMENTWISE.get(y.kind, y.kind.upper())
        require(kind in OPERATORS, y.kind)
        require(xs[-1].dtype.kind not in "iu" or y.kind in _ON_INTEGERS, f"{y.kind} of integers")
        layout = self.shared_layout(y)
        blobs = [
            self._operand(x, layout)
            if any(not each.is_constant and each.shape == y.shape for each in xs)
            else self.get(x, layout)
            for x in xs
        ]
        self.result(kind, layout, *blobs)

    emit_floor_mod = emit_elementwise

    def emit_activation(self, y: Expr, x: Expr) -> None:
        how, values, layout = y["how"], y["values"], self.layout(x)
        slopes = [self.get(constant(values[0]), layout)] if how == "prelu" else []
        options = {
            "leaky_relu": {"alpha": (*values, 0)[0]},
            "gelu_tanh": {"approximate": True},
        }.get(how, {})
        kind = (
            lowering.CLIPS[values]
            if how == "clip"
            else {"sigmoid": "LOGISTIC", "gelu_tanh": "GELU"}.get(how, how.upper())
        )
        self.result(
            kind,
            layout,
            self.get(x, layout),
            *(s[0] if s.shape[:1] == (1,) else s for s in slopes),
            **options,
        )

    def emit_affine(self, y: Expr, x: Expr) -> None:
        blob = self.get(x, layout := self.layout(x))
        for key, kind in ("factor", "MUL"), ("shift", "ADD"):
            if key in y.params:
                blob = self.operator(
                    kind,
                    blob,
                    self._operand(constant(y[key]), layout),
                    shape=arranged(y.shape, layout),
                )
        self.hold(blob, layout)

    def _ending_in(self, x: Expr, axis: int) -> Axes:
        layout = self.layout(x)
        return (
            (*(each for each in layout if each != axis), axis)
            if axis in layout
            else (*layout[:-1], axis)
            if layout[-1:] == (-1,)
            else (*layout, axis)
        )

    def emit_softmax(self, y: Expr, x: Expr) -> None:
        layout = self._ending_in(x, y["axis"])
        self.result("SOFTMAX", layout, self.get(x, layout), beta=1.0)

    def emit_reduce(self, y: Expr, x: Expr) -> None:
        kind = y["how"].upper() if y["how"] in ("sum", "mean") else f"REDUCE_{y['how'].upper()}"
        layout = self.layout(x)
        self.result(
            kind,
            layout,
            self.get(x, layout),
            ints(*sorted(map(layout.index, y["axes"]))),
            keep_dims=True,
        )

    def emit_cumsum(self, y: Expr, x: Expr) -> None:
        layout = self.layout(x)
        self.result("CUMSUM", layout, self.get(x, layout), np.int32(layout.index(y["axis"])))

    def emit_argmax(self, y: Expr, x: Expr) -> None:
        kind = "ARG_MAX" if y["how"] == "argmax" else "ARG_MIN"
        self.result(kind, range(y.ndim), self.get(x, range(x.ndim)), np.int32(y["axis"]))

    def emit_largest(self, y: Expr, x: Expr) -> None:
        results = [Tensor(y.shape, each.dtype.name) for each in (x, y)]
        self.hold(
            self.several("TOPK_V2", [self.get(x, (0, 1)), np.int32(y.shape[1])], results)[1], (0, 1)
        )

    def emit_segment(self, y: Expr, values: Expr, ids: Expr) -> None:
        kind = {"add": "SUM", "mul": "PROD"}.get(y["how"], y["how"].upper())
        operands = self.get(values, (0, 1)), self.get(ids, [0]), np.int32(y.shape[0])
        self.result(f"UNSORTED_SEGMENT_{kind}", (0, 1), *operands)

    def emit_update(self, y: Expr, x: Expr, update: Expr, *firsts: Expr) -> None:
        parts = (self.get(first, [-1]) for first in firsts)
        start = self.operator("CONCATENATION", *parts, shape=(y.ndim,), axis=0)
        blobs = (self.get(each, range(y.ndim)) for each in (x, update))
        self.result("DYNAMIC_UPDATE_SLICE", range(y.ndim), *blobs, start)

    def emit_size(self, y: Expr) -> None:
        rank = len(self._types[y["blob"]].shape)
        sizes = self.operator("SHAPE", y["blob"], shape=(rank,), like=Tensor((), "int32"))
        self.result("SLICE", [0], sizes, ints(y["axis"]), ints(1))

    def emit_range(self, y: Expr, *bounds: Expr) -> None:
        self.result("RANGE", [0], *(self.get(x, ()) for x in bounds))

    def emit_gather(self, y: Expr, table: Expr, ids: Expr) -> None:
        y.params["name"] = table.params.get("name")
        self.result(
            "GATHER", range(y.ndim), *(self.get(x, range(x.ndim)) for x in y.args), axis=y["axis"]
        )

    def emit_take(self, y: Expr, x: Expr) -> None:
        blob, chosen = self.get(x, layout := self.layout(x)), y["indices"]
        (axis, indices), *_ = chosen.items()
        if not lowering.step_of(indices):
            return self.result("GATHER", layout, blob, indices, axis=layout.index(axis))
        each = [chosen.get(a, np.arange(n)) for a, n in zip(layout, arranged(x.shape, layout))]
        starts, ends, steps = (
            ints(*part) for part in zip(*((i[0], i[-1] + 1, lowering.step_of(i)) for i in each))
        )
        if steps.max() == 1:
            return self.result("SLICE", layout, blob, starts, ends - starts)
        return self.result("STRIDED_SLICE", layout, blob, starts, ends, steps)

    def emit_broadcast(self, y: Expr, x: Expr) -> None:
        layout = self.natural(y)
        repeats = ints(*arranged(y.shape, layout)) // ints(*arranged(x.shape, layout))
        self.result("TILE", layout, self.get(x, layout), repeats)

    def emit_concatenate(self, y: Expr, *xs: Expr) -> None:
        layout = self.shared_layout(y, y["axis"])
        self.result(
            "CONCATENATION",
            layout,
            *(self.get(x, layout) for x in xs),
            axis=layout.index(y["axis"]),
        )

    def emit_pad(self, y: Expr, x: Expr) -> None:
        layout = self.layout(x) if set(y.long_axes) <= set(self.layout(x)) else self.natural(y)
        operands = (
            self.get(x, layout),
            ints(*(y["widths"][a] if a >= 0 else (0, 0) for a in layout)),
        )
        if y["mode"] != "constant":
            self.result("MIRROR_PAD", layout, *operands, mode=int(y["mode"] == "symmetric"))
        elif y["value"]:
            self.result("PADV2", layout, *operands, np.array(y["value"], y.dtype))
        else:
            self.result("PAD", layout, *operands)

    def emit_dense(self, y: Expr, x: Expr) -> None:
        bias = np.zeros(y.shape[y["axis"]], np.float32)
        if found := self.rows(y, x):
            blob, shape, kernel = found
            return self.result(
                "FULLY_CONNECTED",
                (-1, y["axis"]),
                self.reshaped(blob, shape, (1, x.size)),
                kernel.T,
                bias,
            )
        layout = self._ending_in(x, y["axis"])
        layout = layout if len(layout) > 1 else (-1, *layout)
        if len(layout) == 4 and y.size > len(bias):  # The GPU delegate takes no product of images.
            options: Any = {"stride_w": 1, "stride_h": 1, "padding": VALID}
            return self.result(
                "CONV_2D",
                layout,
                self.get(x, layout),
                y["kernel"].T[:, None, None],
                bias,
                **options,
            )
        keeps = y.size > len(bias) and len(layout) > 2
        return self.result(
            "FULLY_CONNECTED",
            layout if keeps or len(layout) == 2 else (-1, y["axis"]),
            self.get(x, layout),
            y["kernel"].T,
            bias,
            keep_num_dims=keeps,
        )

    def emit_matmul(self, y: Expr, a: Expr, b: Expr) -> None:
        is_transposed = [axis for axis in self.layout(b) if axis > 0] == [2, 1]
        blobs = (
            self.get(a, (-1, 0, 1, 2)),
            self.get(b, (-1, 0, 2, 1) if is_transposed else (-1, 0, 1, 2)),
        )
        self.result("BATCH_MATMUL", (-1, 0, 1, 2), *blobs, adj_y=is_transposed)

    def _image(self, kind: str, *operands: Any, **options: Any) -> None:
        y = self.current
        require(y.ndim == 4 or kind == "CONV_3D", f"a {y.kind} along {y.ndim - 2} axes")
        self.result(
            kind,
            range(y.ndim),
            *(self.get(x, range(x.ndim)) if isinstance(x, Expr) else x for x in operands),
            **options,
        )

    def emit_convolution(self, y: Expr, x: Expr) -> None:
        kind = (
            "CONV_3D"
            if y.ndim == 5
            else "DEPTHWISE_CONV_2D"
            if y["kernel"].shape[-2] == 1 < x.shape[-1]
            else "CONV_2D"
        )
        require(y.ndim < 6, f"a convolution along {y.ndim - 2} axes")
        kernel = y["kernel"].transpose(np.argsort(OPERATORS[kind].kernel_axes[1]))
        self._image(kind, x, kernel, np.zeros(y.shape[-1], np.float32), **_geometry(y))

    def emit_deconvolution(self, y: Expr, x: Expr) -> None:
        kernel, bias = np.moveaxis(y["kernel"], -1, 0), np.zeros(y.shape[-1], np.float32)
        self._image("TRANSPOSE_CONV", ints(*y.shape), kernel, x, bias, **_geometry(y))

    def emit_pool(self, y: Expr, x: Expr) -> None:
        window = {"filter_height": y["window"][0], "filter_width": y["window"][-1]}
        self._image(
            "MAX_POOL_2D" if y["how"] == "max" else "AVERAGE_POOL_2D", x, **window, **_geometry(y)
        )

    def emit_resize(self, y: Expr, x: Expr) -> None:
        method, origin = y["mode"].split("_")
        kind = "RESIZE_BILINEAR" if method == "linear" else "RESIZE_NEAREST_NEIGHBOR"
        self._image(
            kind,
            x,
            ints(*y.shape[1:3]),
            align_corners=origin == "corners",
            half_pixel_centers=origin == "centers",
        )

    def emit_depth_to_space(self, y: Expr, x: Expr) -> None:
        self._image(y.kind.upper(), x, block_size=y["size"])

    emit_space_to_depth = emit_depth_to_space
