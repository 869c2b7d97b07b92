"""The TFLite files that applications ship: several signatures, state, audio and text."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.io import wavfile

import jaxnn
from tests import corpus
from tests.litert import OpResolverType, assert_same_outputs, open_litert, run_litert, stream_litert
from tests.oracle import all_cases, assert_close, needs_data

pytestmark = [needs_data, pytest.mark.usefixtures("_quick_compiles")]

NAMES = (
    sorted(path.stem for path in corpus.FOLDER.glob("applications/*.tflite"))
    if corpus.FOLDER
    else []
)
QUICK = "kv_cache_toy", "sdpa_composite", "wake_word", "yamnet"


def path_of(name):
    return corpus.FOLDER / "applications" / f"{name}.tflite"


def feeds_for(net):
    rng, graph = np.random.default_rng(0), net.graph
    return {
        name: rng.uniform(
            0,
            1 if graph.tensor(name).is_real else 2,
            [24 if axis in graph.free_axes(name) else n for axis, n in enumerate(shape)],
        ).astype(graph.tensor(name).held_as)
        for name, shape in zip(net.inputs, net.input_shapes)
    }


@pytest.mark.parametrize("name", [name for name in NAMES if all_cases or name in QUICK])
def test_each_signature_verifies_has_gradients_and_is_saved(name, tmp_path):
    net = jaxnn.load(path_of(name))
    jaxnn.save(net, saved := tmp_path / "saved.tflite")
    old, new = (open_litert(each.read_bytes()) for each in (path_of(name), saved))
    assert new.get_signature_list() == old.get_signature_list()
    for signature in net.signatures or [None]:
        view = net.signature(signature) if signature else net
        feeds = feeds_for(view)
        assert jaxnn.verify(view, feeds).passed
        raw = {key: view.graph.tensor(key).quantize(x) for key, x in feeds.items()}
        if signature:
            np.testing.assert_equal(
                *(each.get_signature_runner(signature)(**raw) for each in (new, old))
            )
        else:
            np.testing.assert_equal(
                *(run_litert(each.read_bytes(), raw.values()) for each in (saved, path_of(name)))
            )
        if reals := [key for key, y in jax.eval_shape(view, feeds).items() if y.dtype.kind == "f"]:
            loss = lambda net, x, reals=reals: sum((net(x)[key] ** 2).mean() for key in reals)  # noqa: E731
            gradients = jax.tree.leaves(nnx.jit(nnx.grad(loss))(view, feeds))
            assert all(np.isfinite(x).all() for x in gradients)
            assert any(x.any() for x in gradients)


def test_the_wake_word_model_streams_as_in_litert():
    net = jaxnn.load(path_of("wake_word"))
    frames = np.random.default_rng(0).integers(-128, 128, (100, 1, 3, 40), np.int8)
    ys = jax.lax.scan(net.step, net.initial_state(), frames)[1]
    assert_same_outputs(ys, stream_litert(path_of("wake_word").read_bytes(), frames))


def test_the_wake_word_models_logits_stream_as_in_litert(tmp_path):
    net = jaxnn.load(path_of("wake_word"))
    net = net.cut(next(x.outputs for x in net.summary().layers if x.type == "FULLY_CONNECTED"))
    jaxnn.save(net, path := tmp_path / "logit.tflite")
    frames = np.random.default_rng(0).integers(-128, 128, (100, 1, 3, 40), np.int8)
    ys = jax.lax.scan(net.step, net.initial_state(), frames)[1]
    assert_same_outputs(ys, stream_litert(path.read_bytes(), frames))
    assert len(np.unique(ys)) > 10


def test_the_toy_decoder_decodes_as_in_litert():
    net, interpreter = (
        jaxnn.load(path_of("kv_cache_toy")),
        open_litert(path_of("kv_cache_toy").read_bytes(), OpResolverType.AUTO),
    )

    def decode(first, later):
        caches, tokens = np.zeros((2, 1, 100, 4, 4), np.float32), np.zeros((1, 100), np.int32)
        tokens[0, :3] = 5, 77, 301
        for step in range(2, 10):
            feeds = {"tokens": tokens, "positions": np.arange(100, dtype=np.int32)[None]}
            ys = (later if step > 2 else first)(
                feeds | {"cache_0": caches[0], "cache_1": caches[1]}
            )
            caches = ys["output_1_0"], ys["output_1_1"]
            tokens[0, step + 1] = np.argmax(ys["output_0"][0, step])
        return tokens, ys["output_0"]

    runners = map(interpreter.get_signature_runner, net.signatures)
    expected = decode(*(lambda feeds, run=run: run(**feeds) for run in runners))
    actual = decode(*map(net.signature, net.signatures))
    np.testing.assert_array_equal(actual[0], expected[0])
    assert_close(actual[1], expected[1])


def test_yamnet_names_a_sound(jaxnn_command, tmp_path):
    wavfile.write(
        tmp_path / "a.wav",
        44100,
        np.int16(9000 * np.sin(np.arange(90000) * 2 * np.pi * 440 / 44100)),
    )
    (report,) = json.loads(jaxnn_command("run", path_of("yamnet"), "a.wav", "--json").out)
    assert report["classes"][0]["label"] == "Sine wave"
