"""The runtimes as functions."""

import numpy as np
import pytest

import jaxnn
from jaxnn.formats.ncnn.runtime import Ncnn
from jaxnn.formats.tflite.runtime import LiteRT
from tests.litert import Model, T
from tests.oracle import write_model


@pytest.fixture
def relu(tmp_path):
    return write_model(tmp_path, "Input in 0 1 x", "ReLU act 1 1 x y 0=0.5")


def test_ncnn_takes_any_strides_and_goes_by_name_or_index(relu, tmp_path):
    x = np.array([[-2.0, 4], [3, -8]]).T
    jaxnn.save(jaxnn.load(relu), binary := tmp_path / "binary.param.bin")
    for path, source, target in [(relu, "x", "y"), (relu, 0, 1), (binary, "0", "1")]:
        (y,) = Ncnn(path, None, threads=1)({source: x}, [target])
        assert y.tolist() == [[-1, 3], [4, -4]]


def test_ncnns_options_can_be_overridden(relu):
    x = np.full(8, 1 + 2**-10, np.float32)
    assert Ncnn(relu, None)({"x": x}, ["y"])[0][0] == x[0]
    assert Ncnn(relu, None, use_bf16_storage=True)({"x": x}, ["y"])[0][0] == 1


def test_what_ncnn_refuses_is_an_error(relu, tmp_path):
    with pytest.raises(jaxnn.Error, match="no blob 'z'"):
        Ncnn(relu, None)({"z": np.ones(1)}, ["y"])
    with pytest.raises(jaxnn.Error, match="refuses the graph"):
        Ncnn(write_model(tmp_path, "Input in 0 1 x", "Mine mine 1 1 x y"), None)


@pytest.mark.parametrize("reference", [False, True])
def test_litert_follows_the_size_of_its_input(tmp_path, reference):
    x, y = (T(np.zeros((1, 2), np.float32)) for _ in range(2))
    run = LiteRT(Model().add("RELU", [x], [y]).write(tmp_path / "m.tflite"), reference=reference)
    assert run({"t0": np.array([[-1.0, 2]])}, ["t1"])[0].tolist() == [[0, 2]]
    assert run({0: np.array([[3.0, -1, 2]])}, [1])[0].tolist() == [[3, 0, 2]]
    with pytest.raises(jaxnn.Error, match="no tensor 'z'"):
        run({"z": np.ones(1)}, [1])
