import cv2
import jax
import ncnn
import numpy as np
import pytest
from PIL import Image

import jaxnn
from jaxnn import image
from tests.oracle import assert_close


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


@pytest.mark.parametrize("seed", range(12))
def test_resizing_gives_the_bytes_of_ncnn_and_of_opencv(seed):
    old, size = np.random.default_rng(seed).integers(2, 90, (2, 2)).tolist()
    photo = noise(*(old if seed else np.multiply(size, 2)))
    mat = ncnn.Mat.from_pixels_resize(
        photo, ncnn.Mat.PixelType.PIXEL_RGB, *photo.shape[1::-1], *size[::-1]
    )
    np.testing.assert_array_equal(image.resize(photo, size), np.array(mat).transpose(1, 2, 0))
    np.testing.assert_array_equal(
        image.resize(photo, size, like="opencv"), cv2.resize(photo, size[::-1])
    )


def test_resizing_works_under_jit_and_on_floats_has_a_gradient():
    photo = noise(9, 13)
    jitted = jax.jit(lambda x: image.resize(x, (5, 20)))
    np.testing.assert_array_equal(jitted(photo), image.resize(photo, (5, 20)))
    assert_close(jitted(np.float32(photo)), cv2.resize(np.float32(photo), (20, 5)), 1e-5)
    assert_close(jax.grad(lambda x: jitted(x).sum())(np.float32(photo)).sum(), 5 * 20 * 3)


@pytest.mark.parametrize(
    ("order", "kind"), [("rgb", "RGB"), ("bgr", "RGB2BGR"), ("gray", "RGB2GRAY")]
)
def test_normalizing_is_ncnns(order, kind):
    photo, count = noise(4, 5), 1 if order == "gray" else 3
    mean, norm = [104.0, 117.0, 123.0][:count], [0.5, 0.25, 2.0][:count]
    mat = ncnn.Mat.from_pixels(photo, getattr(ncnn.Mat.PixelType, f"PIXEL_{kind}"), 5, 4)
    mat.substract_mean_normalize(mean, norm)
    assert_close(image.normalize(photo, mean, norm, order=order), np.array(mat), 1e-6)


def test_a_letterbox_maps_boxes_back_under_jit_and_vmap():
    photos = np.zeros((2, 100, 200, 3), np.uint8)
    photos[:, 20:60, 40:120] = 255
    boxed, placement = jax.jit(jax.vmap(lambda x: image.letterbox(x, (50, 50))))(photos)
    assert (boxed[:, :12] == 114).all()
    rows, cols = np.nonzero(boxed[0, ..., 0] == 255)
    box = np.array([cols.min(), rows.min(), cols.max() + 1, rows.max() + 1])
    assert placement.restore(box).tolist() == [40, 20, 120, 60]
    assert placement.restore(np.array([0, 0, 50, 50])).tolist() == [0, 0, 200, 100]


def test_a_center_crop_is_the_middle_and_must_fit():
    photo = noise(7, 10)
    np.testing.assert_array_equal(image.center_crop(photo, (3, 4)), photo[2:5, 3:7])
    with pytest.raises(jaxnn.Error, match="cannot crop"):
        image.center_crop(photo, (8, 4))


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGBA", "I;16"])
def test_any_kind_of_photo_loads_as_rgb(mode, tmp_path):
    gray = np.uint8([[0, 51, 102], [153, 204, 255]])
    photo = (
        Image.fromarray(np.uint16(gray) * 257)
        if mode == "I;16"
        else Image.fromarray(gray).convert(mode)
    )
    photo.save(tmp_path / "a.png", **({"transparency": bytes(range(256))} if mode == "P" else {}))
    np.testing.assert_array_equal(image.load(tmp_path / "a.png"), np.stack([gray] * 3, -1))


def test_a_photo_is_turned_as_its_exif_data_say(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise(2, 3)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(image.load(tmp_path / "a.png"), np.rot90(noise(2, 3), -1))


def test_a_damaged_photo_is_named(tmp_path):
    Image.fromarray(noise(50, 50)).save(path := tmp_path / "a.jpg")
    for length, message in [(900, "truncated"), (2, "not an image")]:
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(jaxnn.Error, match=rf"a\.jpg: .*{message}"):
            image.load(path)
