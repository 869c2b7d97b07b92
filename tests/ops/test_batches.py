"""ncnn's own batch axis, as pnnx writes it."""

import ncnn
import pytest

import jaxnn
from tests.oracle import assert_close, normal, run_ncnn, write_model


@pytest.mark.parametrize(
    "reshapes",
    [
        ["0=4 1=6 12=0 13=233"],
        ["0=-1 1=3 12=1 13=233"],
        ["0=2 1=6 2=2 12=0 13=1"],
        ["0=-1"],
        ['6="0w,*(0h,0n)" 12=0'],
        ["0=4 1=6 12=0 13=233", "0=2 1=4 2=3 12=233 13=0"],
    ],
)
def test_a_batch_goes_through_layers_and_reshapes_as_in_ncnn(tmp_path, reshapes):
    lines = ["Input x 0 1 x", "Convolution1D c 1 1 x b0 0=3 1=1 6=9"]
    lines += [f"Reshape r{i} 1 1 b{i} b{i + 1} {pairs}" for i, pairs in enumerate(reshapes)]
    path = write_model(tmp_path, *lines, f"Softmax s 1 1 b{len(reshapes)} y")
    jaxnn.save(net := jaxnn.load(path, seed=0), path)
    x = normal(2, 3, 4)
    (expected,) = run_ncnn(path, {"x": ncnn.Mat(x, batch_index=0)}, ["y"])
    assert_close(net(jaxnn.Batch(x)), expected)
    assert_close(net.compile()(jaxnn.Batch(x)), expected)
