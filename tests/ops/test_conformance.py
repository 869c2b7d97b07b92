"""The recorded single-layer cases of ncnn's own test suite."""

import os
import re
from collections import defaultdict

import ml_dtypes
import numpy as np
import pytest

import jaxnn
from jaxnn.ops.ncnn import LAYER_TYPES
from tests.oracle import DATA, assert_same_result, needs_data

pytestmark = [needs_data, pytest.mark.usefixtures("_quick_compiles")]

SAMPLE = None if os.environ.get("JAXNN_ALL_CASES") else 3
"""How many cases of each type and arithmetic to run, spread evenly over its file."""


def arithmetic(kind, param):
    """Float, int8 or so many bits in blocks, as a case's parameters say."""
    line = param.decode().splitlines()[-1]
    ids = [p.id for p in LAYER_TYPES[kind].declared().values() if p.int8]
    term = max((int(x) for id in ids for x in re.findall(rf" {id}=(\d+)", line)), default=0)
    return term // 100 if term >= 400 else min(term, 1)


def cases():
    for path in sorted((DATA / "conformance").glob("*.npz")) if DATA else ():
        families = defaultdict(list)
        with np.load(path) as file:
            for number in sorted({key.split("/")[0] for key in file.files}, key=int):
                families[arithmetic(path.stem, file[f"{number}/param"].tobytes())].append(number)
        for numbers in families.values():
            step = max(len(numbers) / (SAMPLE or len(numbers)), 1)
            yield from ((path.stem, numbers[int(i)]) for i in np.arange(0, len(numbers), step))


@pytest.mark.parametrize(("kind", "number"), list(cases()))
def test_a_case_gives_the_recorded_outputs_and_survives_saving(kind, number, tmp_path):
    with np.load(DATA / "conformance" / f"{kind}.npz") as file:
        case = {key.split("/")[1]: file[key] for key in file.files if key.startswith(f"{number}/")}
    (tmp_path / "case.param").write_bytes(case["param"].tobytes())
    (tmp_path / "case.bin").write_bytes(case["bin"].tobytes())
    net = jaxnn.load(tmp_path / "case.param")
    feeds = {name: case[name] for name in net.inputs}
    outputs = net(feeds)
    assert set(outputs) == {name for name in case if name.startswith("out")}
    for name, y in outputs.items():
        expected = case[name].view(ml_dtypes.bfloat16) if case[name].dtype == "u2" else case[name]
        assert_same_result(kind, y, expected)

    for name in ("saved.param", "saved.param.bin"):
        jaxnn.save(net, tmp_path / name)
        assert (tmp_path / "saved.bin").read_bytes() == case["bin"].tobytes()
        # Equal layers with equal weights compute the same, so they need not be compiled again.
        reloaded = jaxnn.load(tmp_path / name)
        assert [n.op for n in reloaded.graph.nodes] == [n.op for n in net.graph.nodes]


def test_every_type_has_its_index():
    rows = (DATA / "conformance" / "layer-types.txt").read_text().splitlines()
    expected = {name: int(index) for index, name in map(str.split, rows)}
    assert {name: layer.index for name, layer in LAYER_TYPES.items()} == expected
