import jax
import pytest

import jaxnn
from jaxnn.net import derive
from jaxnn.passes.unfuse import unfused
from tests.oracle import assert_close, normal, run_ncnn, write_model
from tests.pruning.models import conv

X = normal(3, 4, 4)
FUSED = ["9=1", "9=2 -23310=1,0.1", "9=3 -23310=2,0.0,0.5", "9=4", "9=5", "9=6 -23310=2,0.2,0.5"]


def saved(folder, fused):
    path = write_model(folder, "Input x 0 1 x", conv("y", "x", 3, 4, more=fused))
    jaxnn.save(jaxnn.load(path, seed=0), path)
    return path


@pytest.mark.parametrize("fused", FUSED)
def test_an_activation_apart_from_its_layer_is_still_ncnns(fused, tmp_path):
    net = jaxnn.load(path := saved(tmp_path, fused))
    apart = derive(net, unfused(net.graph, {"y"}))
    assert len(apart.graph.nodes) == len(net.graph.nodes) + 1
    assert_close(apart(X), *run_ncnn(path, {"x": X}, ["y"]))


def test_the_logits_of_a_quantised_layer_can_be_cut_out(tmp_path):
    net = jaxnn.quantize(jaxnn.load(saved(tmp_path, "9=4")), [X])
    apart = derive(net, unfused(net.graph, {"y"}))
    assert_close(jax.nn.sigmoid(apart.cut(apart.graph.nodes[-1].inputs)(X)), net(X))
