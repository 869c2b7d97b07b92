"""The form of each of ONNX's operators, and the operator for a changed form."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from jaxnn.core import Node, Op, Role, Shape, forms
from jaxnn.core.forms import Form
from jaxnn.errors import Error, require
from jaxnn.ops.onnx.declaration import Takes
from jaxnn.ops.onnx.operands import Stored, encoded
from jaxnn.ops.onnx.operators import Operator
from jaxnn.ops.onnx.quantized import IN_FLOATS
from jaxnn.ops.onnx.reduction import REDUCTIONS

_END = 2**31 - 1


def form(op: Op, *shapes: Shape) -> Form:
    if not isinstance(op, Operator) or op.unsupported:
        return Form()
    found, how = Form(), op.declaration
    is_plain = not op.domain or op.type == "QLinearSoftmax" or op.type.endswith("uantizeLinear")
    rule = _FORMS.get(op.type) if is_plain else None
    with suppress(Error):
        if rule or (how.takes is Takes.ELEMENTS and op.type not in IN_FLOATS):
            found = (rule or _elementwise)(op, *shapes)
    reads = how.reads and sum(t in op.computed for t in op.operands[: how.reads])
    return replace(found, moves=how.moves, reads=reads)


def with_form(op: Op, new: Form) -> Op:
    require(not new.activation, "cannot have an activation")
    rule = _MADE.get(type(new))
    return rule(op, new) if rule else op


def _weight(op: Operator, name: str) -> Stored:
    require(name in op.stored, f"has no {name} of its own")
    return op.stored[name][0]


def _linear(op: Operator, *_: Shape) -> Form:
    _weight(op, "weight")
    kernel, settings = op.stored["weight"][1].shape, dict(op.attributes)
    is_dense, groups = not op.type.endswith(("Conv", "Transpose")), settings.get("group", 1)
    require(len(kernel) == 2 if is_dense else len(kernel) > 2, "has a kernel of another rank")
    require(op.type != "ConvTranspose" or groups == 1, "has its kernel in another order")
    bias = op.operand("bias")
    is_usual = (settings.get("alpha", 1), settings.get("beta", 1), settings.get("transA", 0))
    plain = is_usual == (1, 1, 0) and op.operands[0] in op.computed
    plain = plain and (not bias or ("bias" in op.stored and bias.shape == kernel[-1:]))
    is_float = not any(t.quantized for t, _ in op.stored.values())
    return forms.Linear(
        kernel,
        axis=-1 if is_dense else 1,
        groups=groups,
        has_bias="bias" in op.stored,
        transposed=op.type == "ConvTranspose",
        plain=plain,
        scalable=plain and is_float and "bias" in op.names,
    )


def _with_linear(op: Operator, new: forms.Linear) -> Op:
    kernel, spec = op.stored["weight"]
    shapes = {"weight": tuple(new.kernel[axis] for axis in np.argsort(spec.order))}
    if new.has_bias and "bias" not in op.stored:
        op = op.with_operand("bias", Stored((), kernel.dtype, role=Role.TRAINABLE))
    if new.has_bias and (new.plain or new.fresh):
        shapes["bias"] = new.kernel[-1:]
    for name, shape in shapes.items():
        old = _weight(op, name)
        t = old.with_shape(shape)
        if old.quantized and (new.fresh or shape != old.shape):
            require(old.step, "is a QLinear operator: start from net.dequantized()")
            # The old kernel's widest range suits weights that are trained on the same features.
            count = shape[old.axis] if len(old.scales) > 1 else 1
            widest = int(np.argmax(old.scales))
            scales, zeros = [old.scales[widest]] * count, [old.zero_points[widest]] * count
            t = dequantized(encoded(replace(t, data=b""), scales, zeros, old.axis), op.version)
        op = op.with_operand(name, t)
    return op.with_setting("group", new.groups) if op.type == "Conv" else op


def dequantized(t: Stored, version: int) -> Stored:
    """Encoded integers, as the result of a new DequantizeLinear."""
    settings = np.array(t.scales, np.float32), np.array(t.zero_points, t.dtype)
    # The specification gives int32 no zero point.
    encoding = [Stored.of(x.squeeze()) for x in settings[: 1 if t.dtype == "int32" else 2]]
    name = t.name.decode()
    source = Stored(t.shape, t.dtype, name=f"{name}_quantized".encode(), place=t.place)
    axis: Any = {"axis": t.axis} if len(t.scales) > 1 else {}
    op = Operator.of("DequantizeLinear", version, source, *encoding, **axis)
    return replace(t, step=Node(f"{name}/DequantizeLinear", op, (), (name,)))


def _norm(op: Operator, *_: Shape) -> Form:
    """Of each channel, with a weight for each."""
    count = max(math.prod(_weight(op, name).shape) for name in op.names[1:])
    if op.type == "InstanceNormalization":
        return forms.Window(1, channels=count)
    require(not op.setting("training_mode"), "takes the statistics of its batch")
    return forms.BatchNorm(1, op.setting("epsilon"), channels=count)


def _with_channels(op: Operator, new: Form) -> Op:
    if op.type == "Resize" and new.channels:
        batch, _, *sizes = op.setting("sizes")
        return op.with_setting("sizes", [batch, new.channels, *sizes])
    for name, (t, _) in op.stored.items() if new.channels else ():
        op = op.with_operand(name, t.with_shape((new.channels,)))
    return op


def _elementwise(op: Operator, *_: Shape) -> Form:
    data = [t for t in op.operands if isinstance(t, Stored) and not t.role]
    require(op.computed and all(math.prod(t.shape) == 1 for t in data), "has stored settings")
    name = op.type.lower() if op.operands[0] in op.computed else ""
    if op.type in ("Add", "Mul", "Sub") and not name:
        name = op.type.lower().replace("sub", "rsub")
    is_scalar = len(data) == 1 and len(op.operands) == 2 and data[0].is_real and data[0].data
    stored = {key: t.shape for key, (t, _) in op.stored.items()}
    name = "" if any(t.quantized for t, _ in op.stored.values()) else name
    return forms.Elementwise(name, data[0].array.item() if is_scalar else None, stored)


def _with_elementwise(op: Operator, new: forms.Elementwise) -> Op:
    for name, (t, _) in op.stored.items():
        resized = t.with_shape(new.stored[name])
        if t.quantized and resized is not t:
            require(len(t.scales) == 1, "has scales that cannot follow: use net.dequantized()")
            resized = dequantized(replace(resized, data=b""), op.version)
        op = op.with_operand(name, resized)
    return op


def _clip(op: Operator, *_: Shape) -> Form:
    bounds = zip(map(op.setting, ("min", "max")), (-np.inf, np.inf))
    return forms.Activation(
        "clip", tuple(end if x is None else np.ravel(x).item() for x, end in bounds)
    )


def _reshape(op: Operator, *_: Shape) -> Form:
    if op.operand("shape") not in op.computed:
        return forms.Reshape(tuple(op.setting("shape")))
    result: Any = op.results[0]
    return forms.Reshape(tuple(max(n, 0) for n in result.signature or result.shape), computed=True)


def _with_reshape(op: Operator, new: forms.Reshape) -> Op:
    """Sizes that are computed follow the new type of the result, in `propagate_types`."""
    return op.with_setting("shape", list(new.sizes)) if new.sizes and not new.computed else op


def _bounds(op: Operator) -> list[Any]:
    starts, ends, axes, steps = map(op.setting, ("starts", "ends", "axes", "steps"))
    return [axes or range(len(starts)), list(starts), list(ends), steps or [1] * len(starts)]


def _slice(op: Operator, *shapes: Shape) -> Form:
    rank, index = len(shapes[0] if shapes else op.results[0].shape), {}  # type: ignore[union-attr]
    for axis, start, end, step in zip(*_bounds(op)):
        require(rank or axis >= 0, "has an axis that counts from an unknown end")
        index[axis % rank if axis < 0 else axis] = slice(start, None if end >= _END else end, step)
    return forms.Slice(index)


def _with_slice(op: Operator, new: forms.Slice) -> Op:
    if new.index == _slice(op).index:  # type: ignore[attr-defined]
        return op
    parts: Any = list(new.index.values())
    require(len(parts) == len(_bounds(op)[1]), "cannot cut another axis")
    op = op.with_setting("starts", [part.start or 0 for part in parts])
    return op.with_setting("ends", [_END if part.stop is None else part.stop for part in parts])


def _split(op: Operator, *_: Shape) -> Form:
    sizes = tuple(op.setting("split") or ())
    return forms.Split(op.setting("axis"), sizes, equal=not sizes)


def _concat(op: Operator, *_: Shape) -> Form:
    require(len(op.computed) + len(op.stored) == len(op.operands), "joins stored settings")
    return forms.Concat(op.setting("axis"))


def _pad(op: Operator, *_: Shape) -> Form:
    require(op.setting("axes") is None, "pads only some axes")
    pads = op.setting("pads")
    return forms.Pad(tuple(zip(pads, pads[len(pads) // 2 :])), op.setting("mode") == "constant")


def _with_pad(op: Operator, new: forms.Pad) -> Op:
    return op.with_setting("pads", np.transpose(new.widths).ravel().tolist())


def _resize(op: Operator, *_: Shape) -> Form:
    require(op.operands[0] in op.computed and not dict(op.attributes).get("axes"), "is unusual")
    sizes = op.setting("sizes") if "sizes" in op.names else None
    return forms.Window(1, channels=sizes[1] if sizes and len(sizes) > 1 else 0)


def _reduce(op: Operator, *_: Shape) -> Form:
    require(axes := op.setting("axes"), "reduces all its axes")
    return forms.Reduce(tuple(axes))


def _transpose(op: Operator, *_: Shape) -> Form:
    require(order := op.setting("perm"), "reverses any number of axes")
    return forms.Transpose(tuple(order))


def _blocks(op: Operator, *_: Shape) -> Form:
    is_interleaved = op.setting("mode") == "CRD"
    return forms.Shuffle(1, op.setting("blocksize") ** 2, is_interleaved, to_pixels=True)


def _each(kinds: str, rule: Callable[..., Form]) -> dict[str, Callable[..., Form]]:
    return dict.fromkeys(kinds.split(), rule)


_FORMS: dict[str, Callable[..., Form]] = {
    **_each("Conv ConvTranspose Gemm MatMul QLinearConv QLinearMatMul", _linear),
    **_each("BatchNormalization InstanceNormalization", _norm),
    "Relu": lambda *_: forms.Activation("relu"),
    "Clip": _clip,
    **_each(
        "QuantizeLinear DequantizeLinear", lambda op, *_: forms.Convert() if op.computed else Form()
    ),
    **_each("MaxPool AveragePool LpPool", lambda *_: forms.Window(1)),
    **_each("GlobalMaxPool GlobalAveragePool GlobalLpPool", lambda *_: forms.Window(1)),
    **_each("Resize Upsample", _resize),
    "Reshape": _reshape,
    **_each("Identity Flatten Squeeze Unsqueeze", lambda *_: forms.Reshape()),
    "Transpose": _transpose,
    "DepthToSpace": _blocks,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Pad": _pad,
    **dict.fromkeys(REDUCTIONS, _reduce),
    **_each("Softmax QLinearSoftmax", lambda *_: forms.Softmax()),
    "TopK": lambda *_: forms.TopK(),
    "ArgMax": lambda *_: forms.ArgMax(),
    **_each("ArgMin NonMaxSuppression", lambda *_: forms.Select()),
}
_MADE: dict[type, Callable[..., Op]] = {
    forms.Linear: _with_linear,
    forms.BatchNorm: _with_channels,
    forms.Window: _with_channels,
    forms.Elementwise: _with_elementwise,
    forms.Reshape: _with_reshape,
    forms.Slice: _with_slice,
    forms.Split: lambda op, new: op if new.equal else op.with_setting("split", list(new.sizes)),
    forms.Pad: _with_pad,
}
