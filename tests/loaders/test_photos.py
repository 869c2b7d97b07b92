"""Photos as cameras, scanners and drawing programs save them."""

import numpy as np
import pytest
from PIL import Image

from jaxnn import image

RAMP = np.tile(np.linspace(0, 1, 16), (4, 1))


def assert_shows_the_ramp(path):
    np.testing.assert_allclose(image.load(path), np.dstack([RAMP * 255] * 3), atol=1.01)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("a.pgm", np.uint16(RAMP * 65535)),
        ("a.png", np.uint16(RAMP * 65535)),
        ("a.tif", np.int32(RAMP * 65535)),
        ("a.tif", np.float32(RAMP)),
    ],
)
def test_deep_pixels_are_scaled_to_bytes(tmp_path, name, pixels):
    Image.fromarray(pixels).save(tmp_path / name)
    assert_shows_the_ramp(tmp_path / name)


@pytest.mark.parametrize(
    "pixels", [np.uint16(RAMP * 210), np.int32(RAMP * 3e6 - 1e6), np.float32(RAMP * 4000 - 1000)]
)
def test_values_of_an_unknown_range_are_stretched_with_a_warning(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    with pytest.warns(UserWarning, match="stretched"):
        assert_shows_the_ramp(tmp_path / "a.tif")


@pytest.mark.parametrize(("ink", "alpha"), [(0, 1 - RAMP), (255, RAMP)])
@pytest.mark.parametrize("mode", ["RGBA", "LA"])
def test_ink_on_transparency_gets_a_background(tmp_path, ink, alpha, mode):
    pixels = np.uint8(np.dstack([np.full(RAMP.shape, ink)] * 3 + [np.rint(alpha * 255)]))
    Image.fromarray(pixels).convert(mode).save(tmp_path / "a.png")
    assert_shows_the_ramp(tmp_path / "a.png")


def test_photos_are_found_through_links_and_unread_formats_are_named(tmp_path):
    for name in ("photos/a.jfif", "photos/b.pgm", "photos/c.HEIC", "elsewhere/d.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "photos" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "photos" / "loop").symlink_to(tmp_path / "photos")
    with pytest.warns(UserWarning, match=r"c\.HEIC.*skipped"):
        found = image.files_in(tmp_path / "photos")
    assert [path.name for path in found] == ["a.jfif", "b.pgm", "d.png"]
