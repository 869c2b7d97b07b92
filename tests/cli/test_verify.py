"""`jaxnn verify`."""

import numpy as np
import pytest
from PIL import Image

import jaxnn
from tests.oracle import normal, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")


def test_it_takes_a_photo_an_array_or_nothing(jaxnn_command, model):
    Image.effect_noise((20, 30), 50).save("photo.png")
    np.save("x.npy", normal(1, 3, 8, 8))
    np.savez("x.npz", data=normal(3, 8, 8))
    for arguments in (["photo.png", "--norm", "1/255"], ["x.npy"], ["x.npz"], ["--fp16"]):
        result = jaxnn_command("verify", model, *arguments, "--all")
        assert not result.failed
        assert "10 of 10 blobs compared" in result.out
        assert "fire/dw" in result.out


def test_a_difference_is_named_and_fails(jaxnn_command, model, net):
    net.weights["123"]["bias"][...] += 0.01
    jaxnn.save(net, "changed.param")
    result = jaxnn_command("verify", "changed.param", "--against", model)
    assert result.failed
    assert "the first to differ is blob 'logits' of layer '123'" in result.out
    assert not jaxnn_command("verify", "changed.param", "--against", model, "--tolerance", 1).failed


def test_a_model_without_a_shape_needs_a_size(jaxnn_command, tmp_path):
    path = write_model(tmp_path, "Input in 0 1 x", "Sigmoid s 1 1 x y")
    assert "--size 224" in jaxnn_command("verify", path).err
    result = jaxnn_command("verify", path, "--size", "6x4")
    assert not result.failed
    assert "(3, 4, 6)" in result.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.npy"], "missing.npy: No such file"),
        (["broken.npz"], "broken.npz: is not a NumPy file"),
        (["broken.npz", "--bgr"], "are for photos"),
        (["--against", "broken.npz"], "broken.npz: is not a NumPy file"),
        (["--against", "broken.npz", "--size", "8"], "need the input that they came from"),
        (["--size", "photo"], "there is no photo"),
    ],
)
def test_a_mistake_is_one_message(jaxnn_command, model, tmp_path, arguments, message):
    (tmp_path / "broken.npz").write_text("not an archive")
    result = jaxnn_command("verify", model, *arguments)
    assert result.failed
    assert message in result.err
    assert len(result.err.splitlines()) == 1
