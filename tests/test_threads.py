"""One net serves several threads at once, from its first call on."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

import jaxnn
from tests.litert import assert_same_outputs, run_litert
from tests.loaders.tflite_models import classifier
from tests.oracle import assert_close, normal, run_ncnn

pytestmark = pytest.mark.usefixtures("_quick_compiles")

THREADS = 4


def in_threads(function, inputs):
    together = Barrier(THREADS, timeout=120)

    def call(x):
        together.wait()
        return function(x)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(call, inputs))


@pytest.mark.parametrize("compiled", [False, True])
def test_each_thread_gets_ncnns_result_for_its_own_size(net, model, compiled):
    inputs = [normal(3, 8 + i % 2, 8, seed=i) for i in range(10 * THREADS)]
    for x, y in zip(inputs, in_threads(net.compile() if compiled else net, inputs), strict=True):
        assert_close(y, *run_ncnn(model, {"data": x}, ["prob"]))


@pytest.mark.parametrize("compiled", [False, True])
def test_each_thread_gets_literts_integers(tmp_path, compiled):
    net = jaxnn.load(path := classifier("int8").write(tmp_path / "a.tflite"))
    inputs = np.random.default_rng(0).integers(-128, 128, (10 * THREADS, 1, 4, 4, 3), np.int8)
    for x, y in zip(inputs, in_threads(net.compile() if compiled else net, inputs), strict=True):
        assert_same_outputs(y, run_litert(path.read_bytes(), [x]))
