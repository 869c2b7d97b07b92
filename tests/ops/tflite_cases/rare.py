"""The operators that few vision models have."""

import numpy as np

from tests.litert import Model, OpResolverType, T, const
from tests.ops.tflite_cases.drawing import I8, U8, F, cases, simple

I32, C64 = "int32", "complex64"
ORACLES = dict.fromkeys(
    [
        "SEGMENT_SUM",
        "STABLEHLO_AND",
        "STABLEHLO_SHIFT_LEFT",
        "STABLEHLO_CASE",
        "LOCAL_RESPONSE_NORMALIZATION",
    ],
    OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
)
"""They have no reference kernel or, the last, one that differs from what LiteRT runs."""


def ints(d, high, *shape, low=0):
    return T(np.int32(d.rng.integers(low, high, shape)))


def state(*shape):
    return T(np.zeros(shape, F), state=True)


def weights(d, *shape):
    return d.x(*shape, low=-0.7, high=0.7, stored=True)


simple("SIGN", [F, I32], lambda d: d.model([d.x(2, 5)]))
simple("RELU_0_TO_1", [F, I8, U8], lambda d: d.model([d.x(2, 9)], [d.y(1.5)]))
simple(
    "ATAN2 STABLEHLO_ADD STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_MINIMUM",
    [F],
    lambda d: d.model([d.x(2, 5), d.x(2, 5)]),
)
simple(
    "BITWISE_XOR STABLEHLO_AND", [I32], lambda d: d.model([ints(d, 99, 9, low=-99), ints(d, 99, 9)])
)
simple(
    "RIGHT_SHIFT", [I32], lambda d: d.model([ints(d, 999, 20, low=-999), ints(d, 40, 20, low=-3)])
)
simple("STABLEHLO_SHIFT_LEFT", [I32], lambda d: d.model([ints(d, 99, 9), ints(d, 9, 9)]))
simple(
    "BITCAST",
    [I32],
    lambda d: d.model([ints(d, 9999, 3)], [T(np.zeros((), d.pick("uint8", "int16")))]),
)
simple(
    "BUCKETIZE",
    [F],
    lambda d: d.model([d.x(3, 7)], [d.y(dtype=I32)], "Bucketize", boundaries=[-1.5, 0.25, 3.0]),
)
simple("RANK", [F], lambda d: d.model([d.x(2, 3, 4)], [d.y(dtype=I32)]))
simple("MATRIX_DIAG", [F], lambda d: d.model([d.x(2, 3)]))
simple("MATRIX_SET_DIAG", [F, I8], lambda d: d.model([d.x(2, 3, 4), d.x(2, 3)]))
simple(
    "RANGE",
    [F, I32],
    lambda d: d.model([const(x, d.dtype) for x in d.pick((1, 8, 2.1), (5, -3, -1.5))]),
)
simple("SCATTER_ND", [F], lambda d: d.model([ints(d, 3, 5, 2), d.x(5, 2), const([3, 4, 2])]))
simple("SEGMENT_SUM", [F], lambda d: d.model([d.x(5, 2), const([0, 0, 1, 2, 2])]))
simple("DILATE", [F], lambda d: d.model([d.x(3, 4), const([2, 3]), const(0.5, F)]))


@cases("FAKE_QUANT", F)
def fake_quant(d):
    return d.model([d.x(4, 9)], None, "FakeQuant", min=-1.3, max=2.9, numBits=d.int(3, 8))


@cases("LOCAL_RESPONSE_NORMALIZATION", F)
def local_response(d):
    options = {"radius": d.int(1, 3), "bias": 1.5, "alpha": 0.2, "beta": d.pick(0.5, 0.75)}
    return d.model([d.x(1, 2, 3, 7)], None, "LocalResponseNormalization", **options)


@cases("RFFT2D", C64)
@cases("REAL IMAG COMPLEX_ABS", F)
def spectrum(d):
    z, lengths = T(np.zeros((), C64)), const(d.pick([4, 8], [1, 16], [8, 4]))
    model = Model().add("RFFT2D", [d.x(2, 5, 6, dtype=F), lengths], [z])
    return model if d.kind == "RFFT2D" else model.add(d.kind, [z], [d.y()])


@cases("REVERSE_SEQUENCE", F)
def reverse_sequence(d):
    axes = d.pick({"seqDim": 2, "batchDim": 0}, {"seqDim": 0, "batchDim": 2})
    return d.model([d.x(4, 2, 4), ints(d, 5, 4)], None, "ReverseSequence", **axes)


@cases("SPARSE_TO_DENSE", F)
def sparse_to_dense(d):
    return d.model(
        [const([[0, 1], [2, 0], [2, 3]]), const([3, 4]), d.x(3), d.x()], None, "SparseToDense"
    )


@cases(
    "UNSORTED_SEGMENT_SUM UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_MIN", F, I32
)
def segments(d):
    return d.model([d.x(6, 2), const([2, 0, -1, 2, 1, 0]), const(3 + (d.dtype == I32))])


@cases("HASHTABLE_LOOKUP", F)
def lookup(d):
    inputs = [ints(d, 9, 7), const([0, 2, 3, 7]), weights(d, 4, 3)]
    return d.model(inputs, [d.y(), T(np.uint8(0))])


@cases("EMBEDDING_LOOKUP_SPARSE", F)
def sparse_lookup(d):
    places = const([[0, 0], [0, 1], [2, 0], [2, 1], [2, 2]])
    inputs = [ints(d, 4, 5), places, const([3, 3]), d.x(5, low=0.5), weights(d, 4, 2)]
    return d.model(inputs, None, "EmbeddingLookupSparse", combiner=d.int(0, 2))


@cases("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5", F)
def suppression(d):
    inputs = [
        d.x(20, 4),
        d.x(20, low=0, high=1),
        const(d.pick(4, 16)),
        const(0.3, F),
        const(0.2, F),
    ]
    if d.kind.endswith("4"):
        return d.model(inputs, [d.y(dtype=I32), d.y(dtype=I32)])
    return d.model([*inputs, const(0.4, F)], [d.y(dtype=I32), d.y(), d.y(dtype=I32)])


@cases("CONV_3D_TRANSPOSE", F)
def volume(d):
    is_valid = d.int(0, 1)
    size = [(n - 1) * s + k if is_valid else n * s for n, s, k in [(2, 2, 3), (3, 1, 2), (2, 2, 2)]]
    inputs = [const([1, *size, 3]), weights(d, 3, 2, 2, 3, 2), d.x(1, 2, 3, 2, 2), weights(d, 3)]
    return d.model(inputs, None, "Conv3D", padding=is_valid, strideD=2, strideH=1, strideW=2)


def rnn_layer(d, inputs=4):
    return [weights(d, 3, inputs), weights(d, 3, 3), weights(d, 3), state(2, 3)]


def lstm_layer(d, inputs=4):
    gates = [weights(d, 3, n) for n in (inputs, 3) for _ in range(4)]
    return [*gates, None, None, None, *(weights(d, 3) for _ in range(4)), None, None]


simple(
    "RNN",
    [F],
    lambda d: d.model([d.x(2, 4), *rnn_layer(d)], None, "RNN", fusedActivationFunction=4),
)
simple(
    "LSTM",
    [F],
    lambda d: d.model(
        [d.x(2, 4), *lstm_layer(d), state(2, 3), state(2, 3)],
        None,
        "LSTM",
        fusedActivationFunction=4,
    ),
)


@cases("UNIDIRECTIONAL_SEQUENCE_RNN", F)
def rnn(d):
    major = d.int(0, 1)
    inputs = [d.x(*((5, 2) if major else (2, 5)), 4), *rnn_layer(d)]
    return d.model(
        inputs, None, "SequenceRNN", timeMajor=major, fusedActivationFunction=d.pick(1, 4)
    )


@cases("BIDIRECTIONAL_SEQUENCE_RNN BIDIRECTIONAL_SEQUENCE_LSTM", F)
def bidirectional(d):
    major, merged, second = d.int(0, 1), d.int(0, 1), d.pick(None, "stacked", "backward")
    if merged and d.kind.endswith("LSTM"):
        major = 1  # With the batch first, LiteRT would read beyond the end of its state.
    x, other = (d.x(*((5, 2) if major else (2, 5)), 4) for _ in range(2))
    if is_rnn := d.kind.endswith("RNN"):
        layers = [*rnn_layer(d), *rnn_layer(d)]
    else:
        layers = [*lstm_layer(d), *lstm_layer(d), *(state(2, 3) for _ in range(4))]
    more = [weights(d, 3, 4) if second == "stacked" else None for _ in range(2 if is_rnn else 8)]
    return d.model(
        [x, *layers, other if second else None, *more],
        [d.y() for _ in range(2 - merged)],
        f"BidirectionalSequence{'RNN' if is_rnn else 'LSTM'}",
        timeMajor=major,
        mergeOutputs=merged,
        fusedActivationFunction=4,
    )


@cases("STABLEHLO_PAD", F)
def pad(d):
    widths = {"edgePaddingLow": [1, -1], "edgePaddingHigh": [0, 2], "interiorPadding": [1, 0]}
    return d.model([d.x(3, 4), const(0.5, F)], None, "StablehloPad", **widths)


@cases("STABLEHLO_GATHER", F)
def gather(d):
    axes = {
        "offsetDims": [2, 3],
        "collapsedSliceDims": [0],
        "startIndexMap": [1, 0],
        "indexVectorDim": 2,
    }
    return d.model(
        [d.x(3, 4, 2), ints(d, 3, 2, 3, 2)],
        [d.x(2, 3, 2, 2)],
        "StablehloGather",
        **axes,
        sliceSizes=[1, 2, 2],
    )


@cases("REDUCE_WINDOW", F)
def window(d):
    sizes = (const(each, "int64") for each in ([2, 3], [2, 1], [1, 2]))
    return d.model(
        [d.x(5, 7), const(0.5, F), *sizes], None, "ReduceWindow", reduceFunction=d.pick(1, 3, 4)
    )


def combining(model, kind):
    a, b, y = (T(np.float32(0)) for _ in range(3))
    body = Model(model).add(kind, [a, b], [y]) if kind else Model(model).ends([a, b], [b])
    return body.number


@cases("STABLEHLO_REDUCE_WINDOW", F)
def padded_window(d):
    options = {"windowDimensions": [2, 3], "windowStrides": [2, 1], "baseDilations": [1, 2]}
    options |= {"windowDilations": [1, 2], "padding": [1, 0, 2, 1]}
    body = combining(model := Model(), d.pick("STABLEHLO_ADD", "STABLEHLO_MAXIMUM"))
    inputs = [d.x(5, 7), const(0.5, F)]
    return model.add(
        d.kind, inputs, [d.y()], "StablehloReduceWindow", **options, bodySubgraphIndex=body
    )


@cases("STABLEHLO_SCATTER", F)
def scatter(d):
    body = combining(model := Model(), d.pick("STABLEHLO_ADD", "STABLEHLO_MAXIMUM", None))
    axes = {
        "updateWindowDims": [1],
        "insertedWindowDims": [0],
        "scatterDimsToOperandDims": [0],
        "indexVectorDim": 1,
    }
    inputs = [d.x(4, 3), const([[2], [0]]), d.x(2, 3)]
    return model.add(
        d.kind, inputs, [d.y()], "StablehloScatter", **axes, updateComputationSubgraphIndex=body
    )


def dense(d, model, activation=0):
    """A subgraph from `(1, 3)` to `(1, 3)`."""
    inputs = [d.x(1, 3), weights(d, 3, 3), weights(d, 3)]
    options = {"fusedActivationFunction": activation}
    return (
        Model(model).add("FULLY_CONNECTED", inputs, [d.x(1, 3)], "FullyConnected", **options).number
    )


@cases("STABLEHLO_COMPOSITE", F)
def composite(d):
    inner = dense(d, model := Model())
    options = {
        "name": "example.dense",
        "decompositionSubgraphIndex": inner,
        "compositeAttributes": [0, 0, 1],
    }
    return model.add(d.kind, [d.x(1, 3)], [d.x(1, 3)], "StableHLOComposite", **options)


@cases("IF", F)
def condition(d):
    model = Model()
    branches = {"thenSubgraphIndex": dense(d, model), "elseSubgraphIndex": dense(d, model, 1)}
    return model.add(
        "IF", [T(np.array([d.pick(True, False)])), d.x(1, 3)], [d.x(1, 3)], "If", **branches
    )


@cases("STABLEHLO_CASE", F)
def case(d):
    model = Model()
    branches = [dense(d, model) for _ in range(3)]
    inputs = [T(np.int32(d.int(-1, 3))), d.x(1, 3)]
    return model.add(d.kind, inputs, [d.x(1, 3)], "StablehloCase", branchSubgraphIndices=branches)


@cases("WHILE", F)
def loop(d, count=None):
    """It counts to a stored number, or else to an input. Its kernel is passed through it."""
    model, kernel = Model(), weights(d, 3, 3)

    def carried():
        return [T(np.int32(0)), T(np.int32(0)), d.x(1, 3), d.x(3, 3)]

    ins = carried()
    cond = Model(model).add("LESS", ins[:2], [T(np.array(True))]).ends(ins)
    (i, n, x, w), (j, _, y, _), z = carried(), carried(), d.x(1, 3)
    body = Model(model).add("ADD", [i, const(1)], [j], "Add")
    body.add("FULLY_CONNECTED", [x, w, weights(d, 3)], [z], "FullyConnected").add("TANH", [z], [y])
    body.ends([i, n, x, w], [j, n, y, w])
    inputs, outputs = [const(0), count or const(d.int(2, 5)), d.x(1, 3), kernel], carried()
    model.add(
        "WHILE",
        inputs,
        outputs,
        "While",
        condSubgraphIndex=cond.number,
        bodySubgraphIndex=body.number,
    )
    return model.ends(outputs=[outputs[2], outputs[0]])


def handle(model, name):
    model.add(
        "VAR_HANDLE",
        [],
        [found := T(np.int32(0), type="RESOURCE")],
        "VarHandle",
        container="",
        sharedName=name,
    )
    return found


@cases("CALL_ONCE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE", F)
@cases("READ_VARIABLE", I8)
def streaming(d):
    """A dense layer on the last four inputs."""
    model = Model()
    init = Model(model)
    init.add("ASSIGN_VARIABLE", [handle(init, "past"), d.x(1, 3, 2, stored=True)], [])
    model.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=init.number)
    past, old, both, new = handle(model, "past"), d.x(1, 3, 2), d.x(1, 4, 2), d.x(1, 3, 2)
    model.add("READ_VARIABLE", [past], [old])
    model.add("CONCATENATION", [old, d.x(1, 1, 2)], [both], "Concatenation", axis=1)
    model.add("SLICE", [both, const([0, 1, 0]), const([1, 3, 2])], [new])
    model.add("ASSIGN_VARIABLE", [past, new], [])
    return model.add("FULLY_CONNECTED", [both, *d.filter(3, 8)], [d.y(12)], "FullyConnected")
