"""About what mean square the output of each layer has, when the weights are random."""

import math

from jaxnn.core import rules
from jaxnn.core.dialect import usual_power
from jaxnn.ops.ncnn import activation as act
from jaxnn.ops.ncnn import arithmetic, attention, pooling, resampling, slicing
from jaxnn.ops.ncnn import normalization as norm


def _binary_power(op: arithmetic.BinaryOp, *powers: float) -> float:
    x, y = (*powers, op.b**2)[:2]
    return {"MUL": x * y, "DIV": x / (y or 1), "RDIV": y / (x or 1)}.get(op.op_type.name, x + y)


output_power = rules(
    usual_power,
    {
        act.Activated: lambda op, *_: 0.5 if op.activation_type else 1.0,
        act.ReLU | act.PReLU | act.ELU | act.CELU: lambda _, x: x / 2,
        act.GELU | act.Swish | act.HardSwish | act.Mish: lambda _, x: x / 2,
        act.Sigmoid | act.HardSigmoid | act.TanH | act.Threshold: lambda *_: 0.3,
        act.Clip: lambda op, x: x / 2 if op.min == 0 else x,
        act.GLU: lambda _, x: x * 0.3,
        arithmetic.BinaryOp: _binary_power,
        arithmetic.Eltwise: lambda op, *xs: math.prod(xs) if op.op_type.name == "PROD" else sum(xs),
        attention.Attention: lambda *_: 0.5,
        norm.Scale: lambda _, *xs: math.prod(xs),
        norm.GroupNorm | norm.InstanceNorm | norm.RMSNorm | norm.MVN | norm.Normalize: lambda *_: 1,
        pooling.Pooling1D: lambda op, x: 2 * x if op.pooling_type is pooling.Method.MAX else x,
        resampling.Interp | slicing.Crop: lambda _, x, *others: x,
        slicing.Concat: lambda _, *xs: sum(xs) / len(xs),
    },
)
