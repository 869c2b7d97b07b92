import json

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxnn
from tests.oracle import DATA, all_cases, assert_close, needs_data

pytestmark = pytest.mark.usefixtures("_quick_compiles")

PLAIN = {"score_threshold": 0.1, "nms_top_k": -1, "keep_top_k": 8, "nms_threshold": 0.4}


def scene(seed, count=60, classes=()):
    """Boxes on a coarse grid and scores in tenths, so that ties of both kinds are common."""
    rng = np.random.default_rng(seed)
    corners, sizes = rng.integers(0, 20, (count, 2)), rng.integers(1, 12, (count, 2))
    scores = rng.integers(0, 11, (*classes, count)) / 10
    return np.float32(np.hstack([corners, corners + sizes])), np.float32(scores)


@pytest.mark.parametrize("eta", [1.0, 0.9])
@pytest.mark.parametrize("seed", range(12))
def test_nms_keeps_what_opencv_keeps(seed, eta):
    boxes, scores = scene(seed)
    threshold = [0.25, 0.5, 0.75][seed % 3]
    rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    expected = list(cv2.dnn.NMSBoxes(rectangles, scores, 0.2, threshold, eta))
    settings = {"iou_threshold": threshold, "score_threshold": 0.2, "eta": eta}
    indices, count = jaxnn.nms(boxes, scores, max_outputs=70, **settings)
    assert (indices.tolist(), count) == (expected + [-1] * (70 - len(expected)), len(expected))
    assert jaxnn.nms(boxes, scores, max_outputs=3, **settings)[0].tolist() == expected[:3]


def test_nms_under_vmap_equals_a_loop():
    scenes = [scene(seed) for seed in range(3)]

    def run(boxes, scores):
        return jaxnn.nms(boxes, scores, iou_threshold=0.3, max_outputs=40)[0]

    mapped = jax.jit(jax.vmap(run))(*map(np.stack, zip(*scenes)))
    assert mapped.tolist() == [run(*each).tolist() for each in scenes]


@pytest.mark.parametrize(
    ("boxes", "scores", "kept"),
    [
        (np.zeros((0, 4)), [], []),
        ([[0, 0, 1, 1], [5, 5, 6, 6]], [np.nan, 0.5], [1]),
        ([[2, 2, 2, 2], [2, 2, 2, 2], [3, 3, 3, 3]], [0.9, 0.8, 0.7], [0, 2]),
        ([[0, 0, 9, 9], [9, 9, 0, 0], [9, 9, 0, 0]], [0.9, 0.8, 0.7], [0, 1, 2]),
        ([[np.nan] * 4, [0, 0, 1, 1]], [np.inf, -5], [0, 1]),
    ],
    ids=["none", "NaN score", "no area", "inverted", "NaN box"],
)
def test_odd_candidates_have_a_defined_result(boxes, scores, kept):
    boxes, scores = np.float32(boxes), np.float32(scores)
    indices, count = jaxnn.nms(boxes, scores, iou_threshold=0.5, max_outputs=3)
    assert indices[:count].tolist() == kept
    found = jaxnn.multiclass_nms(
        boxes[None], scores[None, None], **PLAIN | {"score_threshold": -9}, background_label=-1
    )
    assert found.indices[0, : found.counts[0]].tolist() == kept
    assert np.isfinite(jaxnn.soft_nms(boxes, scores.clip(0, 1), max_outputs=3)[1]).all()


def test_mismatched_shapes_are_refused():
    boxes, scores = scene(0, classes=(3,))
    with pytest.raises(jaxnn.Error, match=r"\(60, 4\) and \(59,\)"):
        jaxnn.nms(boxes, scores[0, 1:], iou_threshold=0.5, max_outputs=3)
    with pytest.raises(
        jaxnn.Error, match=r"scores \(B, C, M\), but got \(1, 60, 4\) and \(1, 60, 3\)"
    ):
        jaxnn.multiclass_nms(boxes[None], scores.T[None], **PLAIN)
    with pytest.raises(jaxnn.Error, match="does not divide up 60 rows"):
        jaxnn.multiclass_nms(np.stack([boxes] * 3, 1), scores.T, rois_num=[40, 40], **PLAIN)


def paddle_cases():
    for path in sorted((DATA / "conformance" / "paddle").glob("*.npz")) if DATA else ():
        with np.load(path) as file:
            for number in sorted({key[:2] for key in file.files})[:: 1 if all_cases else 3]:
                case = {key[3:]: file[key] for key in file.files if key.startswith(number)}
                yield pytest.param(case, id=f"{path.stem}-{number}")


@needs_data
@pytest.mark.parametrize("case", list(paddle_cases()))
def test_multiclass_nms_gives_paddles_rows_in_paddles_order(case):
    settings = json.loads(case["attrs"].tobytes())
    found = jaxnn.multiclass_nms(
        case["boxes"], case["scores"], rois_num=case.get("rois_num"), **settings
    )
    rows, offsets = found.to_lod()
    np.testing.assert_array_equal(rows, case["out"])
    np.testing.assert_array_equal(np.diff(offsets), case["counts"])
    np.testing.assert_array_equal(np.asarray(found.indices)[found.rows[..., 0] >= 0], case["index"])


def test_boxes_for_each_class_equal_nms_class_by_class():
    boxes, scores = map(np.stack, zip(*(scene(seed) for seed in range(3))))
    settings = PLAIN | {"keep_top_k": -1, "background_label": 1}
    found = jaxnn.multiclass_nms(boxes.swapaxes(0, 1)[None], scores[None], **settings)
    expected = []
    for c in (0, 2):
        kept, count = jaxnn.nms(
            boxes[c], scores[c], iou_threshold=0.4, max_outputs=60, score_threshold=0.1
        )
        expected += [[c, scores[c, i], *boxes[c, i]] for i in kept[:count].tolist()]
    assert found.rows.shape == (1, 120, 6)
    np.testing.assert_array_equal(found.to_lod()[0], expected)


def test_an_image_without_detections_keeps_its_place():
    boxes, scores = scene(0, classes=(2,))
    found = jaxnn.multiclass_nms(
        np.stack([boxes] * 3), np.stack([scores, 0 * scores, scores]), **PLAIN
    )
    assert found.to_lod()[1].tolist() == [0, 8, 8, 16]


def test_gradients_reach_the_kept_boxes_and_scores_only():
    boxes, scores = scene(0, classes=(2,))

    def total(boxes, scores):
        return jaxnn.multiclass_nms(boxes[None], scores[None], **PLAIN).rows[..., 1:].sum()

    of_boxes, of_scores = jax.grad(total, (0, 1))(boxes, scores)
    kept = np.isin(np.arange(60), jaxnn.multiclass_nms(boxes[None], scores[None], **PLAIN).indices)
    np.testing.assert_array_equal(of_boxes, np.tile(kept[:, None], 4))
    np.testing.assert_array_equal(of_scores, [0 * kept, kept])


def test_memory_is_linear_in_the_boxes():
    arrays = jnp.zeros((50_000, 4)), jnp.zeros(50_000)
    program = jaxnn.nms.lower(*arrays, iou_threshold=0.5, max_outputs=50_000).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100 * 50_000


@pytest.mark.parametrize(
    ("method", "mode"), [("gaussian", "SOFTNMS_GAUSSIAN"), ("linear", "SOFTNMS_LINEAR")]
)
def test_soft_nms_gives_opencvs_scores_and_has_gradients(method, mode):
    boxes, scores = scene(1, 20)[0], np.random.default_rng(0).random(20, np.float32)
    rectangles = np.int32(np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])).tolist()
    flag = getattr(cv2.dnn, f"SOFT_NMSMETHOD_{mode}")
    lowered, expected = cv2.dnn.softNMSBoxes(rectangles, scores, 0.1, 0.3, sigma=0.5, method=flag)

    def run(boxes, scores):
        return jaxnn.soft_nms(boxes, scores, max_outputs=20, method=method, score_threshold=0.1)

    indices, values, count = run(boxes, scores)
    assert indices[:count].tolist() == list(expected)
    assert_close(values[:count], lowered)
    with jax.enable_x64():
        apart = boxes + np.random.default_rng(0).random(boxes.shape) / 10
        check_grads(lambda *xs: run(*xs)[1], (apart, np.float64(scores)), order=1, eps=1e-6)


def test_weighted_nms_averages_each_box_with_those_that_it_suppresses():
    boxes = np.float32([[0, 0, 10, 10], [2, 0, 12, 10], [50, 50, 60, 60], [1, 1, 9, 9]])
    limits = {"iou_threshold": 0.3, "max_outputs": 3, "score_threshold": 0.1}
    kept, merged = jaxnn.weighted_nms(boxes, np.float32([0.9, 0.3, 0.5, 0.05]), **limits)
    assert kept.tolist() == [0, 2, -1]
    assert_close(merged, [[0.5, 0, 10.5, 10], [50, 50, 60, 60], [0, 0, 0, 0]])


@pytest.mark.parametrize("passing", [0, 40, 1500])
def test_boxes_below_the_threshold_change_nothing_however_many_they_are(passing):
    rng = np.random.default_rng(passing)
    corners = rng.uniform(0, 50, (1, 5000, 2))
    boxes = np.float32(np.concatenate([corners, corners + 20], -1))
    scores = np.float32(rng.uniform(0, 0.5, (1, 2, 5000)))
    chosen = np.sort(rng.permutation(5000)[:1500])
    scores[..., chosen[:passing]] = rng.uniform(0.4, 1, (2, passing)).round(2)
    limits = {"score_threshold": 0.5, "nms_threshold": 0.4, "nms_top_k": 30, "keep_top_k": 20}
    many = jaxnn.multiclass_nms(boxes, scores, **limits, background_label=-1)
    few = jaxnn.multiclass_nms(boxes[:, chosen], scores[..., chosen], **limits, background_label=-1)
    np.testing.assert_array_equal(many.rows, few.rows)
    np.testing.assert_array_equal(many.indices, np.where(few.indices < 0, -1, chosen[few.indices]))
