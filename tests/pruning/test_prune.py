"""`prune`, recovering from it, and the command that does both."""

import re

import jax
import numpy as np
import pytest

import jaxnn
from jaxnn.cli.demo import FILES
from tests.oracle import assert_close, normal, run_ncnn, write_model
from tests.pruning.models import conv, prunable, write_shades

pytestmark = pytest.mark.usefixtures("_quick_compiles")


def test_the_digits_stay_readable_at_half_the_flops_and_distilling_comes_closer(tmp_path):
    with np.load(FILES / "held_out.npz") as digits:
        xs = digits["pixels"][:192] / np.float32(16)
    net = jaxnn.load(FILES).without_softmax()
    small, expected = jaxnn.prune(net, xs[:128], flops=0.5), jax.vmap(net)(xs[128:])
    assert small.summary().flops <= 0.5 * net.summary().flops
    assert all(own["bias"].size % 8 == 0 for name, own in small.weights.items() if name != "logits")
    recovered = jaxnn.distill(small, net, xs[:128], steps=100, progress=False)
    before, after = (jax.vmap(each)(xs[128:]) for each in (small, recovered))
    assert np.mean(before.argmax(1) == expected.argmax(1)) > 0.9
    assert np.square(after - expected).mean() < np.square(before - expected).mean()
    jaxnn.save(small, path := tmp_path / "small.param")
    assert_close(before[0], *run_ncnn(path, {"image": xs[128]}, ["logits"]))


def test_channels_that_repeat_others_or_are_unused_cost_nothing(tmp_path):
    lines = "Input x 0 1 x", conv("a", "x", 3, 32, 3, "9=1"), conv("y", "a", 32, 4)
    net, xs = jaxnn.load(write_model(tmp_path, *lines), seed=0), normal(32, 3, 8, 8)
    unused = np.arange(32) % 4 == 0
    net.weights["y"]["weight"][...] *= ~unused[:, None]
    net.weights["a"]["weight"][...] *= np.arange(32) % 4 != 1  # These give a constant.
    assert_close(jaxnn.prune(net, xs, flops=0.5)(xs[0]), net(xs[0]), 1e-3)


def test_a_share_out_of_reach_names_the_smallest_and_what_holds_it(tmp_path):
    lines = (
        "Input x 0 1 x",
        conv("a", "x", 3, 32, 3),
        "LRN lrn 1 1 a n",
        conv("b", "n", 32, 16),
        conv("y", "b", 16, 2),
    )
    net, xs = jaxnn.load(write_model(tmp_path, *lines), seed=0), normal(2, 3, 4, 4)
    with pytest.raises(jaxnn.Error, match=r"'a' \(61.4%\).*lrn \(LRN\)") as raised:
        jaxnn.prune(net, xs, flops=0.5)
    least = float(re.search(r"smallest share is ([\d.]+\d)", str(raised.value))[1])
    assert jaxnn.prune(net, xs, flops=least).weights["a"]["bias"].shape == (32,)


@pytest.mark.parametrize("share", [0, 1.5, -1, np.nan, "half"])
def test_a_wrong_share_is_refused_before_any_sample_is_read(share, net):
    with pytest.raises(jaxnn.Error, match="above 0 and at most 1"):
        jaxnn.prune(net, map(pytest.fail, "read"), flops=share)


@pytest.mark.parametrize("samples", [[], [np.full((3, 8, 8), np.nan)], [np.ones((2, 8, 8))], "a"])
def test_unusable_samples_are_refused(samples, net):
    with pytest.raises(jaxnn.Error, match=r"sample|expects shape"):
        jaxnn.prune(net, samples)


def test_an_int8_net_is_pruned_in_floats_and_can_be_quantised_again(tmp_path):
    xs = normal(4, 3, 8, 8)
    with pytest.warns(UserWarning, match="pruned in floats"):
        small = jaxnn.prune(jaxnn.quantize(prunable(tmp_path), xs, method="minmax"), xs)
    assert jaxnn.verify(jaxnn.quantize(small, xs, method="minmax"), xs[0]).passed


@pytest.mark.parametrize(
    ("data", "said"), [("shades", "accuracy"), ("shades/dark", "output error")]
)
def test_the_command_recovers_and_reports(data, said, tmp_path, jaxnn_command):
    jaxnn.save(net := prunable(tmp_path), tmp_path / "a.param")
    write_shades(tmp_path / "shades")
    result = jaxnn_command("prune", "a.param", data, "-o", "b.param", "--epochs", 1)
    assert not result.failed, result.err
    assert all(row in result.out for row in ("parameters", "MFLOPs", "ms in ncnn", said))
    small = jaxnn.load(tmp_path / "b.param")
    assert small.summary().flops <= 0.5 * net.summary().flops
    assert small.metadata["labels"] == ("dark", "light")
    assert not (tmp_path / "b.param.checkpoints").exists()


def test_a_teacher_of_other_classes_is_refused(tmp_path):
    net = prunable(tmp_path)
    teacher = jaxnn.tasks.describe(net, labels=["cat", "dog"])
    with pytest.raises(jaxnn.Error, match="'dark', 'light', which is not among the labels"):
        jaxnn.tasks.finetune(net, write_shades(tmp_path / "shades"), teacher=teacher)
