"""Each task, on a small net and a dataset of its kind."""

import numpy as np
import pytest
from PIL import Image

import jaxnn
from jaxnn.shrinking import search
from jaxnn.shrinking.judge import limited
from jaxnn.tasks import describe, evaluation
from tests.oracle import all_cases, write_model
from tests.pruning.models import conv
from tests.tasks import ocr, shapes, sounds, yolos
from tests.tasks.test_embed import write_classes

pytestmark = pytest.mark.filterwarnings("ignore:on the held-out examples")


def wide(folder, *head, **description):
    """The hidden layer has most of the weights."""
    lines = "Input x 0 1 x 0=16 1=12 2=3", conv("a", "x", 3, 64), conv("b", "a", 64, 64, 1, "9=1")
    net = jaxnn.load(write_model(folder, *lines, *head), seed=0)
    return describe(net, mean=128, norm=1 / 128, **description)


def scenes(folder, *, masks):
    for index, (photo, rows) in enumerate(yolos.scenes(20, 0)):
        mask = Image.new("L", photo.size)
        for label, *box in rows:
            mask.paste(label + 1, tuple(box))
        for name, picture in [("images", photo), ("masks", mask)][: 1 + masks]:
            (folder / name).mkdir(parents=True, exist_ok=True)
            picture.save(folder / name / f"{index}.png")
    return folder


POOL, SHUFFLE = "Pooling pool 1 1 b pool 0=1 4=1", "PixelShuffle y 1 1 c y 0=2"
DENSE = "InnerProduct y 1 1 pool y 0=16 2=1024"
TASKS = {
    "semantic": lambda own, data: (
        wide(own, conv("y", "b", 64, 3), task="semantic"),
        scenes(data, masks=True),
    ),
    "image": lambda own, data: (
        wide(own, conv("c", "b", 64, 12), SHUFFLE, task="image"),
        scenes(data, masks=False),
    ),
    "embed": lambda own, data: (wide(own, POOL, DENSE, task="embed"), write_classes(data, 8, 40)),
    "text": lambda own, data: (ocr.recognizer(own), ocr.write_lines(data)),
    "detect": lambda _, data: (
        yolos.yolo("v8 raw", "ncnn", yolos.NAMES),
        yolos.write_yolo(data, train=4, valid=4),
    ),
    "pose": lambda _, data: (
        shapes.yolo("ncnn", (2, 3), labels=yolos.NAMES),
        shapes.write(data, points=2, train=4, val=4),
    ),
    "sound": lambda _, data: (
        describe(
            sounds.spotter("ncnn", 49, 10).replace_head(3),
            front_end="mlperf",
            labels=list(sounds.PITCHES),
        ),
        sounds.write_tones(data, 12),
    ),
}


@pytest.fixture(params=TASKS)
def case(request, tmp_path):
    (own := tmp_path / "model").mkdir()
    return TASKS[request.param](own, tmp_path / "data")


def test_a_resample_of_the_examples_has_the_figure_of_a_dataset_of_those(case):
    predictor = evaluation.predictor_for(case[0], None, runtime=True)
    dataset = evaluation.dataset_for(predictor, case[1], "val").thinned(40)
    report, rows = evaluation.examine(predictor, dataset), np.arange(len(dataset.examples))
    key, _ = limited(report)
    assert report["resampled"](rows) == pytest.approx(report[key])
    if key != "recall_at_1":  # An example's nearest neighbour depends on the others.
        part = evaluation.measure(predictor, dataset.thinned(len(rows) // 2))
        assert report["resampled"](rows[::2]) == pytest.approx(part[key])


@pytest.mark.skipif(not all_cases, reason="needs JAXNN_ALL_CASES")
def test_a_net_is_pruned_and_trained_with_its_labels(case, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_MOST_TRAININGS", 1)
    output = tmp_path / "a.param"
    with pytest.raises(jaxnn.Error, match="no candidate fits") as refusal:
        jaxnn.shrink(*case, output, max_bytes=1)
    rows = refusal.value.result.as_json()
    assert "agreement" not in rows[0]
    if "Even with all removed" in str(refusal.value):
        floor = int(str(refusal.value).split("it takes ")[-1].split()[0].replace(",", ""))
        most = (floor + min(row["bytes"] for row in rows)) // 2
        chosen = jaxnn.shrink(*case, output, max_bytes=most, epochs=1).chosen
        assert output.stat().st_size < chosen.bytes <= most
