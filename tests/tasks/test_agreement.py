from types import SimpleNamespace

import numpy as np
import pytest

import jaxnn
from jaxnn.tasks import Prediction, agreement


def measured(ours, theirs):
    class Reference(SimpleNamespace):
        def __call__(self, _):
            return theirs

    net = SimpleNamespace(graph=SimpleNamespace(source="source"))
    return agreement.measure(lambda _: ours, Reference(threshold=0.2, net=net), ["a"])["agreement"]


def found(*rows, **more):
    """A class, a score and a left edge for each box."""
    classes, scores, left = np.reshape(rows, (-1, 3)).T
    return Prediction((), classes, scores, left[:, None] * [1, 0, 1, 0] + [0, 0, 10, 10], **more)


BOX, POINTS, MASK = (0, 0.9, 0), np.zeros((1, 2, 3)), np.eye(4, dtype=bool)[None]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (found((0, 0.3, 1)), found((0, 0.5, 0)), 1),
        (found(BOX), found(BOX, (0, 0.9, 50)), 2 / 3),
        (found((1, 0.9, 0)), found(BOX), 0),
        (found(), found(BOX), 0),
        (found(BOX, keypoints=POINTS + 0.1), found(BOX, keypoints=POINTS), 1),
        (found(BOX, keypoints=POINTS + 3), found(BOX, keypoints=POINTS), 0),
        (found(BOX, masks=~MASK), found(BOX, masks=MASK), 0),
        (
            Prediction(class_map=np.array([0, 0, 0, 1])),
            Prediction(class_map=np.arange(4) // 2),
            0.5,
        ),
        (Prediction(text="wont"), Prediction(text="wants"), 0.6),
        (Prediction(classes=[2, 1]), Prediction(classes=[1, 2]), 0),
        (Prediction(embedding=np.array([3.0, 4])), Prediction(embedding=np.array([2.0, 0])), 0.6),
        (Prediction(image=np.uint8([0, 3])), Prediction(image=np.uint8([1, 5])), 1 - 2.5**0.5 / 2),
        (Prediction([np.float32([np.nan, 1])]), Prediction([np.float32([0, 1])]), 0),
    ],
)
def test_each_kind_of_answer_is_compared(ours, theirs, expected):
    assert measured(ours, theirs) == pytest.approx(expected)


def test_photos_in_which_neither_finds_anything_tell_nothing():
    with pytest.raises(jaxnn.Error, match="finds nothing"):
        measured(found(), found())
