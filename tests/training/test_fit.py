import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxnn
from jaxnn.layers import cpu
from tests.oracle import assert_close, normal

pytestmark = pytest.mark.usefixtures("_quick_compiles")

BATCHES = [(normal(4, 3, 8, 8, seed=i), np.arange(4) % 2) for i in range(3)]


def loss(model, batch):
    logits = jax.vmap(model)(batch[0])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])
    return losses.mean(), {"accuracy": logits.argmax(1) == batch[1]}


def flat(model):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(model)])


def changed(model, original):
    pairs = ((layer, name) for layer, weights in model.weights.items() for name in weights)
    return {
        p
        for p in pairs
        if (model.weights[p[0]][p[1]][...] != original.weights[p[0]][p[1]][...]).any()
    }


def test_fit_equals_a_users_own_loop(net):
    ours, theirs = net.without_softmax(), net.without_softmax()
    history = jaxnn.fit(ours, BATCHES, loss, optax.sgd(0.1), epochs=2)
    optimizer = nnx.Optimizer(theirs, optax.sgd(0.1), wrt=nnx.Param)
    step = nnx.jit(lambda m, o, batch: o.update(m, nnx.grad(lambda m: loss(m, batch)[0])(m)))
    for batch in BATCHES * 2:
        step(theirs, optimizer, batch)
    assert_close(flat(ours), flat(theirs), 1e-6)
    assert len(history.losses) == 6
    assert history.epochs[1]["loss"] == pytest.approx(np.mean(history.losses[3:]))


def test_steps_in_chunks_equal_whole_ones(net, monkeypatch):
    monkeypatch.setattr(cpu, "CHUNK_ELEMENTS", 2 * (3 * 8 * 8 + 1))
    sizes = set()

    def watched(model, batch):
        sizes.add(len(batch[0]))
        return loss(model, batch)

    whole, chunked = net.without_softmax(), net.without_softmax()
    expected = jaxnn.fit(whole, BATCHES, loss, optax.sgd(0.1))
    history = jaxnn.fit(chunked, BATCHES, watched, optax.sgd(0.1), chunked=True)
    assert sizes == {2 if cpu.in_use() else 4}
    assert_close(flat(chunked), flat(whole), 1e-6)
    assert history.epochs[0] == pytest.approx(expected.epochs[0], rel=1e-5)
    with pytest.raises(jaxnn.Error, match="same leading axis"):
        jaxnn.fit(chunked, [(*BATCHES[0], np.ones(3))], loss, chunked=True)


def test_an_optimiser_whose_state_starts_as_the_weights_does_not_overwrite_them(net):
    model, optimizer = net.without_softmax(), optax.contrib.schedule_free_sgd(0.1)
    with pytest.raises(jaxnn.Error, match="the loss is nan at step 2"):
        jaxnn.fit(model, [BATCHES[0], (BATCHES[0][0] * np.nan, BATCHES[0][1])], loss, optimizer)
    np.testing.assert_array_equal(flat(model), flat(net))


def test_the_best_weights_are_kept_and_the_history_plots(net, capsys):
    model, contrary = net.without_softmax(), [(xs, labels + 2) for xs, labels in BATCHES]
    history = jaxnn.fit(model, BATCHES, loss, optax.sgd(0.1), epochs=3, validation=contrary)
    assert history.best_epoch == 0
    kept = np.mean([loss(model, batch)[0] for batch in contrary])
    assert kept == pytest.approx(history.epochs[0]["val_loss"], rel=1e-5)
    assert "epoch 3/3  loss" in capsys.readouterr().err
    assert [axes.get_ylabel() for axes in history.plot().axes] == ["loss", "accuracy"]


def test_frozen_layers_and_statistics_stay(net):
    model = net.without_softmax()
    jaxnn.fit(model, BATCHES, loss, frozen=model.select("fire/*", before="conv1"))
    assert changed(model, net) == {
        ("norm", "scale"),
        ("norm", "bias"),
        ("123", "weight"),
        ("123", "bias"),
    }
    with pytest.raises(jaxnn.Error, match="no layer with weights matches 'conv'; similar names"):
        net.select("conv")
    with pytest.raises(jaxnn.Error, match="nothing to train"):
        jaxnn.fit(model, BATCHES, loss, frozen=model.select("*"))


def test_a_selection_freezes_through_flax_without_a_backward_pass_and_through_optax(net):
    def operations(wanted):
        gradient = nnx.grad(lambda m: loss(m, BATCHES[0])[0], argnums=nnx.DiffState(0, wanted))
        return jax.jit(gradient).lower(net).compile().cost_analysis()["flops"]

    forward = jax.jit(lambda m: loss(m, BATCHES[0])).lower(net).compile().cost_analysis()["flops"]
    frozen = net.select(before="pool")
    assert (
        operations(nnx.All(nnx.Param, nnx.Not(frozen)))
        < 1.1 * forward
        < 0.7 * operations(nnx.Param)
    )

    model = net.without_softmax()
    mask = nnx.map_state(frozen, nnx.state(model, nnx.Param))
    jaxnn.fit(model, BATCHES, loss, optax.selective_transform(optax.sgd(0.1), freeze_mask=mask))
    assert changed(model, net) == {("123", "weight"), ("123", "bias")}


def test_a_net_trains_within_a_module_that_has_state_of_its_own(net, tmp_path):
    class Probe(nnx.Module):
        def __init__(self, rngs):
            self.body, self.head = net.cut("pool"), nnx.Linear(4, 2, rngs=rngs)
            self.norm, self.drop = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, xs):
            return self.head(self.drop(self.norm(jax.vmap(self.body)(xs))))

    def squares(model, batch):
        return jnp.square(model(batch[0])).mean()

    probe, resumed = Probe(nnx.Rngs(0)), Probe(nnx.Rngs(1))
    frozen = probe.body.select(before="norm")
    jaxnn.fit(probe, BATCHES, squares, validation=BATCHES, frozen=frozen, checkpoints=tmp_path)
    assert changed(probe.body, net) == {("fire/dw", "weight")}
    assert probe.norm.mean[...].any()
    jaxnn.fit(resumed, BATCHES, squares, frozen=frozen, checkpoints=tmp_path)
    np.testing.assert_array_equal(probe(BATCHES[0][0]), resumed(BATCHES[0][0]))


def test_a_loss_that_is_not_finite_stops_with_the_last_good_weights(net):
    model = net.without_softmax()
    with pytest.raises(
        jaxnn.Error, match=r"the loss is (nan|inf) at step.*lower the learning rate"
    ):
        jaxnn.fit(model, BATCHES, loss, optax.sgd(1e12), epochs=5)
    assert np.isfinite([loss(model, batch)[0] for batch in BATCHES]).any()
    assert np.isfinite(flat(model)).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": iter(BATCHES), "epochs": 2}, "one epoch only"),
        ({"batches": []}, "no batches"),
        ({"loss": lambda model, batch: jax.vmap(model)(batch[0])}, "one number"),
        ({"validation": BATCHES, "maximize": "f1"}, "no metric 'f1'"),
    ],
)
def test_a_mistake_is_named(net, arguments, message):
    with pytest.raises(jaxnn.Error, match=message):
        jaxnn.fit(net, **{"batches": BATCHES, "loss": loss} | arguments)


def test_an_interrupted_run_resumes_to_the_same_weights(net, tmp_path):
    def until_epoch_two(epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        return BATCHES

    settings = {"epochs": 3, "validation": BATCHES[:1], "checkpoints": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        jaxnn.fit(net.without_softmax(), until_epoch_two, loss, **settings)
    whole, resumed = net.without_softmax(), net.without_softmax()
    history = jaxnn.fit(resumed, lambda epoch: BATCHES if epoch == 2 else [], loss, **settings)
    assert history == jaxnn.fit(whole, BATCHES, loss, **settings | {"checkpoints": None})
    np.testing.assert_array_equal(flat(resumed), flat(whole))

    with pytest.raises(jaxnn.Error, match="another model"):
        jaxnn.fit(net.replace_head(2), BATCHES, loss, **settings)
    about = tmp_path / "run" / "3" / "about" / "metadata"
    about.write_text(json.dumps(json.loads(about.read_text()) | {"version": 3}))
    with pytest.raises(jaxnn.Error, match="format version 3"):
        jaxnn.fit(whole, BATCHES, loss, **settings)
    about.write_text("{")
    with pytest.raises(jaxnn.Error, match="is damaged"):
        jaxnn.fit(whole, BATCHES, loss, **settings)


WORKER = """
import sys, jax
model, rank, address = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address,
                           cluster_detection_method="deactivate", initialization_timeout=120)
import jaxnn, numpy as np, optax
from tests.training.test_fit import BATCHES, flat, loss
net = jaxnn.load(model).without_softmax()
own = [tuple(x[2 * rank : 2 * rank + 2] for x in batch) for batch in (BATCHES * 4)[:10]]
jaxnn.fit(net, own[:5], loss, optax.sgd(0.1), checkpoints=model + ".run")
jaxnn.fit(net, own[5:], loss, optax.sgd(0.1), chunked=True)
np.save(f"{model}{rank}.npy", flat(net))
jax.distributed.shutdown()
"""


def test_two_hosts_with_two_devices_each_train_as_one(net, model, pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    commands = [[sys.executable, "-c", WORKER, model, rank, address] for rank in "01"]
    workers = [subprocess.Popen(c, env=environment, cwd=pytestconfig.rootpath) for c in commands]
    try:
        assert [worker.wait(180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    alone = net.without_softmax()
    jaxnn.fit(alone, (BATCHES * 4)[:10], loss, optax.sgd(0.1))
    for rank in "01":
        np.testing.assert_allclose(np.load(f"{model}{rank}.npy"), flat(alone), rtol=0, atol=1e-5)


def test_a_gradient_that_is_not_finite_at_the_last_step_is_an_error(net):
    def norm_at_zero(model, batch):
        return loss(model, batch)[0] + jnp.linalg.norm(model.weights["123"]["bias"][...] * batch[2])

    before = net.without_softmax()
    jaxnn.fit(before, [(*BATCHES[0], 1.0)], norm_at_zero, optax.sgd(0.1))
    model = net.without_softmax()
    with pytest.raises(jaxnn.Error, match="the gradient is not finite at step 2"):
        jaxnn.fit(model, [(*BATCHES[0], 1.0), (*BATCHES[1], 0.0)], norm_at_zero, optax.sgd(0.1))
    np.testing.assert_array_equal(flat(model), flat(before))
    with pytest.raises(jaxnn.Error, match="not finite at step 1"):
        jaxnn.fit(model, BATCHES[:1], loss, optax.sgd(np.inf))
    np.testing.assert_array_equal(flat(model), flat(before))
    jaxnn.fit(model, [(*BATCHES[1], 0.0)], norm_at_zero, optax.apply_if_finite(optax.sgd(0.1), 1))
    np.testing.assert_array_equal(flat(model), flat(before))


def test_weights_that_start_at_zero_learn_about_as_fast_as_with_adam():
    xs = normal(64, 8)
    batches = [(xs, xs @ normal(8, 4, seed=1) / 4)] * 150

    def progress(optimizer):
        model = nnx.LoRA(8, 4, 4, rngs=nnx.Rngs(0))
        history = jaxnn.fit(
            model, batches, lambda m, b: jnp.square(m(b[0]) - b[1]).mean(), optimizer
        )
        return history.losses[0] - history.losses[-1]

    assert progress(None) > 0.85 * progress(optax.adam(3e-3))


def test_a_resumed_run_may_add_or_drop_validation(net, tmp_path):
    def run(epochs, validation):
        model, settings = net.without_softmax(), {"epochs": epochs, "checkpoints": tmp_path}
        history = jaxnn.fit(model, BATCHES, loss, validation=validation, **settings)
        history.plot()
        return history.best_epoch

    assert [run(1, None), run(2, BATCHES), run(3, None), run(4, BATCHES)] == [None, 1, None, 3]


def test_the_best_epoch_is_one_whose_weights_were_kept():
    history = jaxnn.History()
    assert history.add({"val_loss": 1}, None)
    for metric, maximize, is_best in [(9, None, False), (1, "f1", True), (1, "f1", False)]:
        assert history.add({"val_loss": 2, "f1": 0, "val_f1": metric}, maximize) == is_best
    assert history.best_epoch == 2


def test_checkpoints_leave_what_else_is_in_their_folder(net, tmp_path):
    others = ["2025/notes.txt", "7.orbax-checkpoint-tmp/theirs", "9/arrays/x", "notes.txt"]
    for path in (tmp_path / "runs" / name for name in others):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    jaxnn.fit(net, BATCHES, loss, epochs=2, checkpoints=tmp_path / "runs")
    (tmp_path / "runs" / "2" / "plot.png").write_text("mine")
    history = jaxnn.fit(net, BATCHES, loss, epochs=3, checkpoints=tmp_path / "runs")
    assert len(history.epochs) == 3
    assert all((tmp_path / "runs" / name).read_text() == "mine" for name in others)
    assert [path.name for path in (tmp_path / "runs" / "2").iterdir()] == ["plot.png"]
    assert not (tmp_path / "runs" / "1").exists()
    with pytest.raises(jaxnn.Error, match=r"9: is not a checkpoint of jaxnn's"):
        jaxnn.fit(net, BATCHES, loss, epochs=9, checkpoints=tmp_path / "runs")


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("gs://bucket/run")])
def test_a_bucket_is_refused_and_does_not_become_a_local_folder(net, url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jaxnn.Error, match="is a URL"):
        jaxnn.fit(net, BATCHES, loss, checkpoints=url)
    with pytest.raises(jaxnn.Error, match="is a URL"):
        jaxnn.save(net, f"{url}.param")
    assert not (tmp_path / "gs:").exists()
