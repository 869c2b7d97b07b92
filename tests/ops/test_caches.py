"""Key and value caches, and the shape expressions that decoders use."""

import jax
import numpy as np
import pytest

import jaxnn
from tests.language_models import write_language_model
from tests.oracle import assert_close, compilations, normal, run_ncnn, write_model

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


def decoder(kind, tmp_path):
    """The net, a sequence with its steps on the leading axis, and ncnn's one pass over it."""
    path = write_model(tmp_path, "Input in 0 4 x mask k v", *LINES[kind])
    jaxnn.save(net := jaxnn.load(path, seed=0), path)
    x = normal(1, 5, 8) if kind == "SDPA" else normal(5, 8)
    return net, x, run_ncnn(path, {"x": x, "mask": causal(5)}, ["y"])[0]


def causal(count):
    return np.triu(np.full((count, count), -np.inf, np.float32), 1)


MASKS = {
    "among the new tokens": lambda start, stop: causal(stop - start),
    "over the slots": lambda start, stop: causal(7)[start:stop],
    "as ncnn has it": lambda start, stop: causal(stop)[start:],
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("kind", LINES)
def test_steps_with_fixed_caches_equal_ncnns_one_pass(kind, mask, tmp_path):
    net, x, whole = decoder(kind, tmp_path)
    state = net.initial_state(x, causal(5), capacity=7)
    for start, stop in [(0, 2), (2, 4), (4, 5)]:
        state, y = net.step(state, x[..., start:stop, :], MASKS[mask](start, stop))
        assert_close(y, whole[..., start:stop, :])
    assert state["length"] == 5


def test_past_the_capacity_a_step_raises_and_a_scan_gives_nan(tmp_path):
    net, x, whole = decoder("MultiHeadAttention", tmp_path)
    inputs = x[:, None], np.zeros((5, 1, 1), np.float32)
    state, ys = jax.lax.scan(net.step, net.initial_state(capacity=3), inputs)
    assert_close(ys[:3, 0], whole[:3])
    assert np.isnan(ys[3:]).all()
    state, _ = net.step(net.initial_state(capacity=3), x[:3], causal(3))
    with pytest.raises(jaxnn.Error, match="4 tokens in caches whose capacity is 3"):
        net.step(state, x[3:4], causal(1))


def test_a_state_needs_a_capacity_and_sizes_that_can_be_known(tmp_path):
    net, *_ = decoder("SDPA", tmp_path)
    with pytest.raises(jaxnn.Error, match="capacity=256"):
        net.initial_state()
    with pytest.raises(jaxnn.Error, match="give example inputs"):
        net.initial_state(capacity=4)


def test_generation_compiles_twice_and_gives_ncnns_tokens(tmp_path):
    net = jaxnn.load(path := write_language_model(tmp_path))
    tokens = [3, 1, 4]
    state, new = net.initial_state(capacity=32), tokens
    with compilations() as count:
        for _ in range(20):
            positions = np.arange(len(tokens) - len(new), len(tokens), dtype=np.int32)
            state, logits = net.step(state, np.int32(new), positions, causal(len(new)))
            tokens = tokens + (new := [int(np.asarray(logits)[-1].argmax())])
    assert len(count) == 2
    feeds = {"in0": np.int32(tokens), "in1": np.arange(23, dtype=np.int32), "in2": causal(23)}
    assert run_ncnn(path, feeds, ["out0"])[0].argmax(1)[2:-1].tolist() == tokens[3:]
