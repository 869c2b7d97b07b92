"""An op that cannot take its settings or its inputs says so itself, with a `jaxnn.Error`.

The executor lets any other exception surface, as the bug that it is.
"""

import os
from collections import Counter

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn.errors import Limit
from jaxnn.ops.ncnn import LAYER_TYPES
from tests.litert import packed, schema, unpacked
from tests.mutations import EDGES, in_fields, in_layers, pick
from tests.ops import configurations, tflite_cases
from tests.oracle import normal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

TRIALS = 150 if os.environ.get("JAXNN_ALL_CASES") else 3


def other_shape(rng, shape):
    shape, place, size = list(shape), rng.integers(len(shape) + 1), pick(rng, [1, 1, 2, 3, 5, 8])
    return pick(
        rng,
        [
            [*shape[:place], size, *shape[place + 1 :]],
            [*shape[:place], size, *shape[place + 1 :]],
            [*shape[:place], size, *shape[place:]],
            shape[:place] + shape[place + 1 :],
            shape[::-1],
        ],
    )


def with_a_wrong_input(rng, arrays):
    inputs = [
        jax.ShapeDtypeStruct(np.shape(x), jax.dtypes.canonicalize_dtype(x.dtype)) for x in arrays
    ]
    for index in rng.permutation(len(inputs))[: rng.integers(1, 3)]:
        dtype = pick(rng, [inputs[index].dtype] * 6 + [np.float32, np.int32, np.int8, bool])
        inputs[index] = jax.ShapeDtypeStruct(other_shape(rng, inputs[index].shape), dtype)
    return inputs


def in_parameters(rng, data):
    """Gives a parameter of the last layer a small number or a short array."""
    kind = data.rstrip().split(b"\n")[-1].split()[0].decode()
    if not (declared := list(LAYER_TYPES[kind].declared().values())):
        return data
    numbers = b",".join(b"%d" % n for n in rng.integers(-3, 7, rng.integers(1, 6)))
    value = pick(rng, [b"%d" % rng.integers(-3, 9), b"%d" % pick(rng, EDGES), numbers + b","])
    return data.rstrip() + b" %d=%s\n" % (pick(rng, declared).id, value)


def in_operands(rng, data):
    """Changes an operand's shape, type or small integers, and keeps its stored bytes fitting."""
    model = unpacked(data)
    graph = model.subgraphs[0]
    tensor, choice = pick(rng, graph.tensors), rng.integers(6)
    names = {number: name for name, number in vars(schema.TensorType).items()}
    names[schema.TensorType.RESOURCE] = "int32"
    buffer = model.buffers[tensor.buffer]
    values = np.frombuffer(b"" if buffer.data is None else buffer.data, names[tensor.type].lower())
    if choice < 2:
        tensor.shape = other_shape(rng, tensor.shape if tensor.shape is not None else [])
    elif choice == 2:
        tensor.type = pick(rng, [0, 2, 3, 6, 7, 9])
        tensor.quantization = pick(rng, graph.tensors).quantization
    elif choice == 3:
        operator = pick(rng, graph.operators)
        operator.inputs = [
            pick(rng, [i, i, -1, pick(rng, operator.inputs)]) for i in operator.inputs
        ]
    elif values.size:
        values = values.copy()
        values[rng.integers(values.size)] = np.array(rng.integers(-6, 9)).astype(values.dtype)
    if values.size:
        count = int(np.prod(tensor.shape))
        buffer.data = np.resize(values, count).astype(names[tensor.type].lower()).view(np.uint8)
    return packed(model)


def attempts(path, arrays, mutations, seed):
    """Each loads and traces a changed file, or the file itself on changed inputs."""
    clean, rng = path.read_bytes(), np.random.default_rng(seed)
    for trial in range(TRIALS):
        mutation = pick(rng, mutations) if trial % 3 else None
        path.write_bytes(mutation(rng, clean) if mutation else clean)

        def attempt(mutation=mutation):
            net = jaxnn.load(path, seed=0 if path.suffix == ".param" else None)
            if mutation is in_operands:
                shapes = net.input_shapes
                jax.eval_shape(net, *(jax.ShapeDtypeStruct(s, np.float32) for s in shapes))
            else:
                jax.eval_shape(net, *(arrays if mutation else with_a_wrong_input(rng, arrays)))

        yield attempt


def ncnn_attempts(kind, folder, seed=0):
    _, path, feeds = configurations.build(kind, seed, folder)
    return attempts(path, list(feeds.values()), [in_parameters, in_parameters, in_layers], seed)


def tflite_attempts(case, folder, seed=0):
    model = tflite_cases.draw(*case, seed)
    path = model.write(folder / "model.tflite")
    return attempts(path, model.feeds, [in_operands, in_operands, in_fields], seed)


@pytest.mark.parametrize(
    ("make", "cases"),
    [(ncnn_attempts, configurations.DRAWERS), (tflite_attempts, tflite_cases.CASES)],
)
@pytest.mark.parametrize("part", range(4))
@pytest.mark.usefixtures("_quick_compiles")
def test_a_wrong_setting_or_input_is_an_error_or_runs(make, cases, part, tmp_path, monkeypatch):
    monkeypatch.setattr(Limit.RANDOM_WEIGHTS, "most", 10**6)
    outcomes = Counter()
    for case in list(cases)[part::4]:
        for attempt in make(case, tmp_path):
            try:
                attempt()
                outcomes["ran"] += 1
            except jaxnn.Error:
                outcomes["refused"] += 1
    assert outcomes.keys() == {"ran", "refused"}


@pytest.mark.parametrize("bug", [TypeError, AttributeError, KeyError, ValueError])
def test_a_bug_is_not_blamed_on_the_model(net, bug, monkeypatch):
    def broken(*_, **__):
        raise bug("ours")

    monkeypatch.setattr(jaxnn.layers, "batch_norm", broken)
    for use in (lambda: net(normal(3, 8, 8)), net.summary):
        with pytest.raises(bug, match="ours"):
            use()
