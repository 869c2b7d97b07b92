"""The operators of most models."""

import numpy as np
from flatbuffers import flexbuffers

from tests.litert import T, const
from tests.ops.tflite_cases.drawing import ALL, I8, I16, U8, F, cases, simple


@cases("AVERAGE_POOL_2D MAX_POOL_2D", *ALL)
@cases("L2_POOL_2D", F)
def pool(d):
    window = {"filterWidth": d.int(1, 4), "filterHeight": d.int(2, 3)}
    return d.model([d.x(d.int(1, 2), 7, 8, 3)], None, "Pool2D", **window, **d.window(), **d.fused())


@cases("CONV_2D DEPTHWISE_CONV_2D", *ALL)
def convolution(d):
    window, options = (d.int(1, 3), d.int(2, 3)), d.window() | d.fused()
    options |= {"dilationWFactor": d.int(1, 2), "dilationHFactor": d.int(1, 2)}
    if d.kind == "CONV_2D":
        weights, name = d.filter(6, *window, d.pick(4, 4, 2) if d.dtype != U8 else 4), "Conv2D"
    else:
        options["depthMultiplier"] = d.int(1, 2)
        weights, name = (
            d.filter(1, *window, 4 * options["depthMultiplier"], axis=3),
            "DepthwiseConv2D",
        )
    x = d.x(d.int(1, 2), 7, 8, 4)
    return d.model([x, *weights], [d.y(12)], name, **options)


@cases("CONV_3D", F)
def convolution_3d(d):
    options = d.window() | d.fused() | {"strideD": d.int(1, 2), "dilationDFactor": d.int(1, 2)}
    return d.model(
        [d.x(1, 5, 6, 7, 2), *d.filter(2, 3, 2, 2, 4, axis=4)], None, "Conv3D", **options
    )


@cases("TRANSPOSE_CONV", *ALL)
def transposed(d):
    options, (kernel, bias) = d.window(), d.filter(3, 3, 4, 2, per_channel=True)
    grow = (0, 0) if options["padding"] == 0 else (3 - options["strideH"], 4 - options["strideW"])
    size = const([1, 4 * options["strideH"] + grow[0], 5 * options["strideW"] + grow[1], 3])
    return d.model([size, kernel, d.x(1, 4, 5, 2), bias], [d.y(12)], "TransposeConv", **options)


@cases("FULLY_CONNECTED", *ALL)
def fully_connected(d):
    inputs = d.pick(7, 900)
    x, options = d.x(d.int(1, 2), 30, inputs), d.fused() | {"keepNumDims": d.int(0, 1)}
    return d.model([x, *d.filter(20, inputs)], [d.y(2 * inputs**0.5)], "FullyConnected", **options)


@cases("BATCH_MATMUL", F, I8, I16)
def matmul(d):
    x, y = d.int(0, 1), d.int(0, 1)
    inputs = [
        d.x(2, *((5, 3) if x else (3, 5))),
        d.x(*d.pick((), (2,)), *((4, 5) if y else (5, 4))),
    ]
    return d.model(inputs, [d.y(30)], "BatchMatMul", adjX=x, adjY=y)


@cases("ADD SUB MUL", *ALL, "int32")
@cases("DIV", *ALL, "int32")
def binary(d):
    # For a numerator near zero, LiteRT's DIV shifts by 32 bits, which C leaves undefined.
    low = 1 if d.kind == "DIV" else -4
    other = d.x(
        *d.pick((2, 9, 8), (8,), (2, 1, 8)),
        low=low,
        encoding=d.encoding(5),
        stored=d.pick(False, True),
    )
    return d.model([d.x(2, 9, 8, low=low), other], [d.y(7)], d.kind.title(), **d.fused())


def fixed_output(d, reach, zero):
    """The encodings that LiteRT prescribes, by the range and the zero point in int8."""
    if d.dtype == F:
        return d.y()
    return d.y(
        encoding=(2.0**-15, 0) if d.dtype == I16 else (reach / 256, zero + 128 * (d.dtype == U8))
    )


def pair(d, **limits):
    return [d.x(2, 3, 4, **limits), d.x(3, 4, **limits)]


simple("SQUARED_DIFFERENCE", [F, I8], lambda d: d.model(pair(d), [d.y(40)]))
simple("MAXIMUM MINIMUM", ALL, lambda d: d.model(pair(d)))
simple(
    "POW FLOOR_DIV FLOOR_MOD",
    [F, "int32"],
    lambda d: d.model([d.x(3, 4, low=1, high=9), d.x(4, low=1)]),
)
simple("ADD_N", [F], lambda d: d.model([d.x(3, 4) for _ in range(3)]))
simple("LOGICAL_AND LOGICAL_OR", ["bool"], lambda d: d.model(pair(d)))
simple("LOGICAL_NOT", ["bool"], lambda d: d.model([d.x(9)]))
simple("CEIL FLOOR ROUND NEG SIN COS SQUARE ZEROS_LIKE", [F], lambda d: d.model([d.x(40)]))
simple("RELU RELU6", ALL, lambda d: d.model([d.x(9000, high=8)], [d.y(7)]))
simple("RELU_N1_TO_1 HARD_SWISH", [F, I8, U8], lambda d: d.model([d.x(9000)], [d.y(3)]))
simple("ABS EXP", [F, I8, I16], lambda d: d.model([d.x(9000)], [d.y(20)]))
simple("ELU", [F, I8], lambda d: d.model([d.x(9000)], [d.y(3)]))
simple("LOG SQRT RSQRT", [F, I8, I16], lambda d: d.model([d.x(9000, low=0.1)], [d.y(3)]))
simple("GELU", ALL, lambda d: d.model([d.x(9000)], [d.y(3)], "Gelu", approximate=d.int(0, 1)))
simple(
    "LEAKY_RELU", ALL, lambda d: d.model([d.x(9000)], [d.y(3)], "LeakyRelu", alpha=d.pick(0.2, 1.5))
)
simple(
    "PRELU", [F, I8, U8], lambda d: d.model([d.x(1, 9, 9, 3), d.x(1, 1, 3, stored=True)], [d.y(9)])
)
simple("LOGISTIC", ALL, lambda d: d.model([d.x(9000)], [fixed_output(d, 1, -128)]))
simple("TANH", ALL, lambda d: d.model([d.x(9000)], [fixed_output(d, 2, 0)]))
simple(
    "SOFTMAX",
    ALL,
    lambda d: d.model([d.x(90, 7)], [fixed_output(d, 1, -128)], "Softmax", beta=d.pick(1.0, 3.5)),
)
simple("LOG_SOFTMAX", [F, I8, U8], lambda d: d.model([d.x(90, 7)], [fixed_output(d, 16, 127)]))
simple(
    "L2_NORMALIZATION",
    [F, I8, U8],
    lambda d: d.model([d.x(90, 7)], [fixed_output(d, 2, 0)], "L2Norm"),
)
simple("DEQUANTIZE", [I8, U8, I16], lambda d: d.model([d.x(40)], [d.y(dtype=F)]))
simple("QUANTIZE", [I8, U8, I16], lambda d: d.model([d.x(9000)], [d.y(3, d.pick(I8, I16))]))
simple(
    "CAST",
    [F, "int32", "bool"],
    lambda d: d.model([d.x(40)], [d.y(dtype=d.pick(F, "int32", "bool"))], "Cast"),
)


@cases("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", F, I8)
def comparison(d):
    return d.model([x := d.x(90), d.pick(x, d.x(90, encoding=d.encoding(3)))], [d.y(dtype="bool")])


@cases("SUM MEAN REDUCE_MAX REDUCE_MIN", *ALL)
@cases("REDUCE_PROD", F, I8, I16)
@cases("REDUCE_ALL REDUCE_ANY", "bool")
def reduction(d):
    out = d.y({"SUM": 20, "MEAN": 3, "REDUCE_PROD": 60}.get(d.kind))
    axes = const(d.pick([1, 2], [-1], [0, 2, 2]))
    return d.model([d.x(1, 2, 3, 4), axes], [out], "Reducer", keepDims=d.int(0, 1))


@cases("ARG_MAX ARG_MIN", F, I8)
def arg(d):
    name = "ArgMax" if d.kind == "ARG_MAX" else "ArgMin"
    return d.model(
        [d.x(3, 40, 5), const(d.int(-1, 1))], [T(np.zeros((), "int64"))], name, outputType=4
    )


@cases("RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR", *ALL)
def resize(d):
    mode = d.pick({}, {"alignCorners": True}, {"halfPixelCenters": True})
    inputs = [d.x(1, 5, 6, 8), const([d.int(1, 17), d.pick(4, 12, 13)])]
    return d.model(inputs, None, d.kind.title().replace("_", ""), **mode)


@cases("CONCATENATION", *ALL)
def concatenation(d):
    other = d.x(
        1, 3, 4, encoding=d.encoding(5) if d.dtype == U8 else None, stored=d.pick(False, True)
    )
    return d.model([d.x(1, 3, 4), other], None, "Concatenation", axis=d.int(-3, 2))


@cases("STRIDED_SLICE", F, I8)
def strided_slice(d):
    step = d.pick(1, 1, 2, -1)
    bounds = (
        const([0, 1, 1 if step > 0 else -1]),
        const([1, 2, 9 if step > 0 else 0]),
        const([1, 1, step]),
    )
    masks = {"beginMask": d.pick(0, 4), "endMask": d.pick(0, 2), "shrinkAxisMask": d.pick(0, 1, 2)}
    return d.model([d.x(1, 4, 5, 3), *bounds], None, "StridedSlice", **masks)


def image(d):
    return d.x(1, 4, 6, 8)


def indices(d, *shape):
    return T(np.int32(d.rng.integers(0, 4, shape)))


WIDTHS, SOME = [[0, 0], [1, 2], [0, 3], [2, 0]], (F, I8)
simple("RESHAPE", SOME, lambda d: d.model([image(d), const(d.pick([1, -1, 8], [-1]))]))
simple(
    "SQUEEZE",
    SOME,
    lambda d: d.model([d.x(1, 3, 1, 2)], None, "Squeeze", squeezeDims=d.pick([], [-2])),
)
simple("EXPAND_DIMS", SOME, lambda d: d.model([d.x(1, 3, 2), const(d.int(-2, 2))]))
simple("TRANSPOSE", SOME, lambda d: d.model([image(d), const([0, *d.rng.permutation(3) + 1])]))
simple("REVERSE_V2", SOME, lambda d: d.model([image(d), const([d.int(1, 3)])]))
simple("BROADCAST_TO", SOME, lambda d: d.model([d.x(3, 1), const([2, 3, 4])]))
simple("BROADCAST_ARGS", ["int32"], lambda d: d.model([const([3, 1]), const([2, 1, 4])]))
simple("TILE", SOME, lambda d: d.model([d.x(2, 3), const([2, 3])]))
simple("FILL", [F], lambda d: d.model([const([2, 3]), d.x()]))
simple("SHAPE", SOME, lambda d: d.model([image(d)], [d.y(dtype="int32")], "Shape", outType=2))
simple(
    "PACK",
    SOME,
    lambda d: d.model([d.x(1, 3, 4), d.x(1, 3, 4)], None, "Pack", valuesCount=2, axis=d.int(0, 3)),
)
simple(
    "UNPACK",
    SOME,
    lambda d: d.model([d.x(1, 2, 2, 2)], [d.y(), d.y()], "Unpack", num=2, axis=d.int(1, 3)),
)
simple(
    "SPLIT",
    SOME,
    lambda d: d.model([const(d.int(1, 3)), image(d)], [d.y(), d.y()], "Split", numSplits=2),
)
simple(
    "SPLIT_V",
    SOME,
    lambda d: d.model([image(d), const([-1, 3]), const(-1)], [d.y(), d.y()], "SplitV", numSplits=2),
)
simple("PAD", ALL, lambda d: d.model([image(d), const(WIDTHS)]))
simple("PADV2", SOME, lambda d: d.model([image(d), const(WIDTHS), d.x(1, stored=True)]))
simple(
    "MIRROR_PAD",
    SOME,
    lambda d: d.model([image(d), const(WIDTHS)], None, "MirrorPad", mode=d.int(0, 1)),
)
simple("SPACE_TO_DEPTH", SOME, lambda d: d.model([image(d)], None, "SpaceToDepth", blockSize=2))
simple("DEPTH_TO_SPACE", SOME, lambda d: d.model([image(d)], None, "DepthToSpace", blockSize=2))
simple(
    "SPACE_TO_BATCH_ND",
    SOME,
    lambda d: d.model([d.x(2, 4, 6, 2), const([2, 3]), const([[1, 1], [0, 3]])]),
)
simple(
    "BATCH_TO_SPACE_ND",
    SOME,
    lambda d: d.model([d.x(12, 2, 3, 2), const([2, 3]), const([[1, 0], [0, 2]])]),
)
simple("SLICE", SOME, lambda d: d.model([image(d), const([0, 1, 2, 0]), const([1, -1, 3, 5])]))
simple("DYNAMIC_UPDATE_SLICE", [F], lambda d: d.model([d.x(4, 5), d.x(2, 2), indices(d, 2)]))
simple(
    "GATHER",
    SOME,
    lambda d: d.model(
        [d.x(2, 4, 5), indices(d, 2, 3)], None, "Gather", axis=d.int(1, 2), batchDims=d.int(0, 1)
    ),
)
simple("GATHER_ND", SOME, lambda d: d.model([d.x(4, 5, 3), indices(d, 6, 2)]))
simple("EMBEDDING_LOOKUP", [F], lambda d: d.model([indices(d, 6), d.x(4, 3, stored=True)]))
simple(
    "SELECT SELECT_V2", SOME, lambda d: d.model([T(d.rng.random(3) > 0.5), d.x(3, 3), d.x(3, 3)])
)
simple(
    "ONE_HOT",
    [F],
    lambda d: d.model(
        [indices(d, 2, 3), const(3), d.x(), d.x()], None, "OneHot", axis=d.int(-1, 1)
    ),
)
simple("TOPK_V2", SOME, lambda d: d.model([d.x(3, 40), const(5)], [d.y(), d.y(dtype="int32")]))
simple(
    "CUMSUM",
    [F],
    lambda d: d.model(
        [image(d), const(d.int(-1, 2))], None, "Cumsum", exclusive=d.int(0, 1), reverse=d.int(0, 1)
    ),
)


@cases("UNIDIRECTIONAL_SEQUENCE_LSTM", F, I8)
def lstm(d):
    real, plain = d.dtype == F, d.pick(True, False)
    coupled, peepholes, projected, normed = (not plain and d.pick(True, False) for _ in range(4))
    size, major, out = 3 if projected else 5, d.int(0, 1), d.encoding(1)
    peepholes &= real or not projected

    def gates(make, absent=()):
        return [None if (coupled and i == 0) or i in absent else make() for i in range(4)]

    def vector():
        return d.x(
            5,
            low=-1,
            high=1,
            encoding=d.encoding(1, F if real else I16),
            dtype=F if real else I16,
            stored=True,
        )

    inputs = [d.x(*(6, 1)[:: 2 * major - 1], 4)]
    for columns in (4, size):
        inputs += gates(lambda columns=columns: d.filter(5, columns, per_channel=False)[0])
    inputs += [gate if peepholes else None for gate in gates(vector)[:3]]
    inputs += gates(lambda: d.filter(5, 1, per_channel=False)[1])
    inputs += d.filter(size, 5, per_channel=False) if projected else [None, None]
    cell = T(np.zeros((1, 5), F if real else I16), None if real else 2.0**-11, state=True)
    inputs += [T(np.zeros((1, size), d.dtype), *out, state=True), cell]
    inputs += gates(vector) if normed and real else [None] * 4
    between = [] if real else [d.y(1, I16) for _ in range(4)] + [d.y(encoding=out)]
    options = {
        "fusedActivationFunction": 4,
        "cellClip": d.pick(0.0, 10.0 if plain else 0.8),
        "timeMajor": major,
    }
    return d.model(
        inputs, [d.y(encoding=out)], "UnidirectionalSequenceLSTM", intermediates=between, **options
    )


@cases("SVDF", F, I8)
def svdf(d):
    wide = F if d.dtype == F else I16
    time = d.x(6, 3, low=-1, high=1, encoding=d.encoding(2, wide), dtype=wide, stored=True)
    state = T(np.zeros((2, 18), wide), *d.encoding(16, wide), state=True)
    inputs = [
        d.x(2, 4),
        d.filter(6, 4, per_channel=False)[0],
        time,
        d.filter(3, 1, per_channel=False)[1],
        state,
    ]
    return d.model(inputs, [d.y(6)], "SVDF", rank=2, fusedActivationFunction=1)


@cases("TFLite_Detection_PostProcess", F, U8)
def post_process(d):
    options = {
        "max_detections": 6,
        "max_classes_per_detection": 1,
        "num_classes": 3,
        "detections_per_class": 3,
    }
    options |= {
        "use_regular_nms": d.pick(True, False),
        "nms_score_threshold": 0.2,
        "nms_iou_threshold": 0.3,
    }
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    unit = d.encoding(1)
    scores, anchors = (
        d.x(1, 40, 4, low=0, high=0.7, encoding=unit),
        d.x(40, 4, low=0.2, high=0.7, encoding=unit, stored=True),
    )
    return d.model(
        [d.x(1, 40, 4), scores, anchors],
        [d.y(dtype=F) for _ in range(4)],
        flexbuffers.Dumps(options),
    )
