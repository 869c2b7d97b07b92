import cv2
import jax
import numpy as np
import pytest

import jaxnn
from jaxnn import Blob, BlobShape
from tests.oracle import assert_close
from tests.test_image import noise

BLOB = Blob(np.arange(120, dtype=np.int16).reshape(2, 3, 4, 5))


def test_shapes_follow_opencv():
    shape = BlobShape(2, 3, 4)
    assert (BlobShape(), BlobShape(5), BlobShape.all(2, 7)) == ((1, 1, 1, 1), (5,), (7, 7))
    assert shape == BlobShape([2, 3, 4]) == BlobShape.like(np.zeros((2, 3, 4)))
    assert (shape.dims(), shape.size(-1), shape.xsize(3), shape.canonical_axis(-3)) == (3, 4, 1, 0)
    assert (shape.total(), shape.total(1), shape.total(0, -1), shape.total(1, 1)) == (24, 12, 6, 1)
    assert (shape.slice(-2) + shape.slice(0, 1)).total() == 24
    empty = BlobShape.empty()
    assert (empty.is_empty(), empty.total(), empty.slice(2, 3)) == (True, 0, empty)


def test_blobs_follow_opencv():
    assert (BLOB.num(), BLOB.channels(), BLOB.rows(), BLOB.cols()) == (2, 3, 4, 5)
    assert (BLOB.size2(), BLOB.elem_size(), BLOB.total(2), BLOB.dims()) == ((5, 4), 2, 20, 4)
    assert BLOB.offset(1, 2, 3, 4) == BLOB.offset([1, 2, 3, 4]) == BLOB.data[1, 2, 3, 4]
    assert (BLOB.offset(), BLOB.offset(1)) == (0, 60)
    np.testing.assert_array_equal(BLOB.get_plane(1, 2), BLOB.get_planes(1)[2])
    matrix = BLOB.reshaped(BlobShape(0, 60))
    assert (matrix.channels(), matrix.rows(), matrix.offset(1, 2, 0, 0)) == (60, 1, 62)
    assert not matrix.equal_shape(BLOB)
    assert isinstance(BLOB.to_jax(), jax.Array)
    assert not np.shares_memory(BLOB.to_numpy(), BLOB.data)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: BLOB.size(4),
        lambda: BLOB.total(3, 1),
        lambda: BLOB.offset(2),
        lambda: BLOB.get_plane(0, 3),
        lambda: BLOB.reshaped([6, 20]).get_plane(0, 0),
        lambda: BLOB.reshaped([7]),
        lambda: BlobShape.all(-1),
        lambda: Blob.from_images([]),
    ],
)
def test_what_opencv_asserts_is_an_error(mistake):
    with pytest.raises(jaxnn.Error):
        mistake()


@pytest.mark.parametrize("crop", [False, True])
@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("size", [(16, 12), (45, 50), None])
def test_from_images_matches_opencv(size, swap, crop):
    photos, mean = [noise(30, 41), noise(23, 17, 1)], (10, 20, 30)
    expected = cv2.dnn.blobFromImages(photos, 0.5, size or (0, 0), mean, swapRB=swap, crop=crop)
    assert_close(Blob.from_images(photos, 0.5, size, mean, swap, crop), expected, 1e-6)


def test_a_blob_is_a_pytree_that_a_net_runs(net):
    blob = jax.jit(lambda photos: Blob.from_images(photos, 1 / 255, (8, 8)))(
        [noise(9, 9), noise(5, 20)]
    )
    assert jax.tree.map(lambda x: x[:1], blob).num() == 1
    assert_close(jax.vmap(net)(blob.data)[1], net(blob.get_planes(1)))
