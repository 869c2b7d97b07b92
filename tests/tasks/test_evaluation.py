import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import jaxnn
from jaxnn.tasks import metrics
from tests.oracle import write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")


@pytest.mark.parametrize("seed", range(8))
def test_average_precision_is_that_of_pycocotools(seed):
    rng, ours, truths, found = np.random.default_rng(seed), metrics.AveragePrecision(), [], []

    def rows(photo, boxes, classes, **more):
        for n, (box, label) in enumerate(zip(boxes, classes)):
            item = {"image_id": photo, "category_id": int(label), "area": 1}
            item["bbox"] = [*box[:2], *(box[2:] - box[:2])]
            yield item | {key: values[n].item() for key, values in more.items()}

    for photo in range(12):
        low = rng.uniform(0, 60, (count := rng.integers(9), 2))
        boxes, classes = (
            np.hstack([low, low + rng.uniform(15, 40, low.shape)]),
            rng.integers(3, size=count),
        )
        crowds, copies = (
            rng.random(count) < 0.15,
            rng.integers(count or 1, size=count * [2, 60][photo % 2]),
        )
        guesses = boxes[copies] + rng.uniform(-5, 5, (len(copies), 4))
        labels = np.where(rng.random(len(copies)) < 0.8, classes[copies], rng.integers(4))
        scores = rng.random(len(copies)).round(2)
        ours.add(guesses, labels, scores, boxes, classes, crowds)
        truths += rows(photo, boxes, classes, iscrowd=crowds)
        found += rows(photo, guesses, labels, score=scores)
    coco = COCO()
    coco.dataset = {
        "info": {},
        "images": [{"id": n} for n in range(12)],
        "categories": [{"id": n} for n in range(4)],
        "annotations": [each | {"id": n} for n, each in enumerate(truths, 1)],
    }
    coco.createIndex()
    theirs = COCOeval(coco, coco.loadRes(found), "bbox")
    for step in theirs.evaluate, theirs.accumulate, theirs.summarize:
        step()
    curves = np.array(list(ours.by_class().values()))
    np.testing.assert_allclose([curves.mean(), curves[:, 0].mean()], theirs.stats[:2], atol=1e-9)


@pytest.fixture
def colors(tmp_path):
    """A model that names the strongest channel, and photos of which one is in the wrong folder."""
    model = write_model(tmp_path, "Input x 0 1 x 0=4 1=4 2=3", "Pooling p 1 1 x y 0=1 4=1")
    model.with_suffix(".labels.txt").write_text("red\nlime\nblue\n")
    for folder, shown in {"red": ["red", "red", "lime"], "Blue": ["blue"]}.items():
        (tmp_path / "data" / folder).mkdir(parents=True)
        for index, color in enumerate(shown):
            Image.new("RGB", (5, 7), color).save(tmp_path / "data" / folder / f"{index}.png")
    return model


@pytest.mark.parametrize("options", [[], ["--runtime"]])
def test_models_of_both_formats_are_measured_side_by_side(jaxnn_command, colors, options):
    jaxnn.save(jaxnn.load(colors), "b.tflite")
    reports = json.loads(jaxnn_command("eval", colors, "b.tflite", "data", "--json", *options).out)
    assert [report["accuracy"] for report in reports] == [0.75, 0.75]
    assert reports[1]["confusion"] == {"classes": ["Blue", "red"], "counts": [[1, 0, 0], [0, 2, 1]]}
    assert "0.6667" in jaxnn_command("eval", colors, "b.tflite", "data", *options).out


def test_ranking_finds_the_channel_order(jaxnn_command, colors):
    colors.with_suffix(".labels.txt").write_text("blue\nlime\nred\n")
    result = jaxnn_command("eval", colors, "data", "--rank-preprocessing", "--json")
    assert [("--bgr" in x["options"], x["accuracy"]) for x in json.loads(result.out)[::9]] == [
        (True, 0.75),
        (False, 0),
    ]


def test_a_class_that_the_model_lacks_is_refused(jaxnn_command, colors, tmp_path):
    (tmp_path / "data" / "Blue").rename(tmp_path / "data" / "navy")
    assert "'navy', which is not among the labels" in jaxnn_command("eval", colors, "data").err


def test_miou_leaves_out_unlabelled_pixels(tmp_path):
    net = jaxnn.load(write_model(tmp_path, "Input x 0 1 x 0=4 1=2 2=3", "Softmax s 1 1 x y 1=1"))
    for name, pixels in {
        "images": 255 * np.eye(3)[[[0, 0, 1, 1], [0, 0, 1, 1]]],
        "masks": [[0, 1, 1, 1], [0, 0, 255, 1]],
    }.items():
        (tmp_path / name).mkdir()
        Image.fromarray(np.uint8(pixels)).save(tmp_path / name / "a.png")
    report = jaxnn.tasks.evaluate(net, tmp_path)
    assert report["classes"] == {"class 0": {"miou": 3 / 4}, "class 1": {"miou": 3 / 4}}
