"""The passes work on a format that says only which form each of its ops has."""

import numpy as np
import pytest

import jaxnn
from jaxnn.variables import low_rank
from tests.oracle import assert_close, normal
from tests.toy_format import classifier

X = normal(8, 8, 3)
SAMPLES = [normal(8, 8, 3, seed=seed) for seed in range(16)]


@pytest.fixture
def toy():
    return classifier(classes=4)


def test_its_flops_are_counted(toy):
    assert toy.summary().flops == 2 * (6 * 6 * 27 * 32 + 4 * 4 * 288 * 48 + 48 * 4)


def test_its_activations_are_fused(toy):
    tidy = jaxnn.optimize(toy)
    assert [node.name for node in tidy.graph.nodes] == ["stem", "body", "pool", "logits"]
    assert_close(tidy(X), toy(X))


def test_pruning_finds_the_channels_that_do_nothing(toy):
    toy.weights["body"]["weight"][...] *= np.arange(32)[:, None] % 2
    small = jaxnn.prune(toy, SAMPLES, flops=0.55)
    assert small.weights["body"]["weight"].shape == (3, 3, 16, 48)
    assert_close(small(X), toy(X))


def test_an_adapter_that_runs_beside_its_layer_equals_the_merged_one(toy):
    adapted = jaxnn.optimize(toy).with_lora("body", rank=1)
    adapted.weights["body"]["weight_lora_b"][...] = normal(1, 48)
    assert low_rank.layers_of(adapted.graph, adapted.weights) == {"body"}
    assert_close(adapted(X), adapted.merged()(X))
    assert not np.allclose(adapted(X), toy(X), atol=0.01)


def test_batch_norm_goes_back_before_a_fused_activation(toy):
    normalized = jaxnn.optimize(toy).with_batch_norm([X])
    assert "norm_mean" in normalized.weights["stem"]
    normalized.train()
    assert_close(normalized(X), toy(X))


def test_it_takes_a_new_head(toy):
    assert toy.replace_head(7)(X).shape == (7,)


def test_what_it_lacks_is_refused(toy):
    with pytest.raises(jaxnn.Error, match="no integers"):
        jaxnn.quantize(toy, SAMPLES)
