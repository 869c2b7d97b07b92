"""Key and value caches, and the shape expressions that decoders use."""

import numpy as np
import pytest

import jaxnn
from tests.oracle import assert_close, normal, run_ncnn, write_model

LINES = {
    "MultiHeadAttention": ["MultiHeadAttention a 4 3 x mask k v y k2 v2 0=8 1=2 2=64 5=1 7=1"],
    "SDPA": ["Split s 1 3 x q key value", "SDPA a 6 3 q key value mask k v y k2 v2 5=1 7=1"],
}


@pytest.mark.parametrize("kind", LINES)
def test_decoding_token_by_token_equals_ncnns_one_pass(kind, tmp_path):
    path = write_model(tmp_path, "Input in 0 4 x mask k v", *LINES[kind])
    jaxnn.save(net := jaxnn.load(path, seed=0), path)
    x, mask = normal(3, 8), np.triu(np.full((3, 3), -np.inf, np.float32), 1)
    x = x[None] if kind == "SDPA" else x
    (whole,) = run_ncnn(path, {"x": x, "mask": mask}, ["y"])
    assert_close(net(x, mask)[0], whole)
    caches = {}
    for step in range(3):
        token = slice(step, step + 1)
        outputs = net({"x": x[..., token, :], "mask": mask[token, : step + 1], **caches})
        caches = {"k": outputs["k2"], "v": outputs["v2"]}
        assert_close(outputs["y"], whole[..., token, :])
