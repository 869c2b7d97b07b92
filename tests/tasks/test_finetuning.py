import json
import re

import numpy as np
import pytest
from PIL import Image

import jaxnn
from jaxnn.data import datasets
from jaxnn.passes.dataflow import heads
from jaxnn.tasks import Predictor, evaluate, finetune
from jaxnn.tasks.finetuning import plan_for, yolo_head
from jaxnn.tasks.finetuning.augmentation import Mosaics
from jaxnn.tasks.finetuning.batches import Batches
from jaxnn.tasks.finetuning.plan import Settings
from tests import corpus
from tests.litert import run_litert
from tests.oracle import assert_close, needs_data, write_model
from tests.tasks.yolos import NAMES, SIZE, scenes, write_voc, write_yolo, yolo


@pytest.mark.parametrize(("kind", "name"), [("v8 raw", "a.param"), ("v5", "a.tflite")])
def test_a_detector_learns_new_classes_and_its_runtime_agrees(jaxnn_command, tmp_path, kind, name):
    jaxnn.save(yolo(kind, "ncnn" if name.endswith("param") else "tflite"), name)
    data = write_yolo(tmp_path / "data", train=64, valid=8)
    options = "--epochs", "6", "--batch-size", "1", "--rate", "0.03"
    result = jaxnn_command("finetune", name, data, "-o", f"out/{name}", *options)
    before, after = map(float, re.findall(r"mAP50 (?:before|after): ([\d.]+)", result.out))
    assert before < 0.2 < 0.6 < after
    assert "keeps what it knows of 'blue'" in result.out
    assert jaxnn.load("out").metadata["labels"] == tuple(NAMES)
    (report,) = json.loads(jaxnn_command("eval", "out", data, "--runtime", "--json").out)
    assert report["map50"] == pytest.approx(after, abs=0.02)


@pytest.mark.usefixtures("_quick_compiles")
@pytest.mark.parametrize(("kind", "format"), [("v8", "ncnn"), ("v8", "tflite"), ("v5", "ncnn")])
def test_a_decoded_head_keeps_its_boxes_and_the_classes_that_stay(kind, format, tmp_path):
    old = Predictor(yolo(kind, format))
    plan = plan_for(old, write_voc(tmp_path, train=2, val=1), Settings())
    jaxnn.save(plan.net, path := tmp_path / ("a.param" if format == "ncnn" else "a.tflite"))
    new, photo = Predictor(jaxnn.load(path)), np.asarray(next(scenes(1, 0))[0])
    before, after = (x.reading().decode(x(photo).outputs, (SIZE, SIZE)) for x in (old, new))
    assert (new.net.metadata["labels"], after.scores.shape[1]) == (("blue", "red"), 2)
    assert_close(after.boxes, before.boxes)
    assert_close(after.scores[:, 0], before.scores[:, 1])


@needs_data
@pytest.mark.usefixtures("_quick_compiles")
def test_the_anchors_of_a_real_yolov5_are_read_from_its_last_layers():
    net = jaxnn.load(corpus.FOLDER / "applications" / "yolov5n_f16.tflite")
    head = yolo_head.find(net, "yolov5", np.zeros((640, 640, 3), np.float32), (640, 640))
    found = [level.anchors for level in head.levels]
    assert_close(found, list(jaxnn.heads.YOLOV5_ANCHORS.values()), 1e-3)


@needs_data
@pytest.mark.parametrize(
    ("name", "old", "new", "shape"),
    [
        ("yolov8n_192_int8", [1], [3], (1, 7, 756)),
        ("ssd_mobilenet_v1_uint8", [273, 546], [9, 18], (1, 10, 4)),
    ],
)
def test_a_tflite_detector_takes_a_new_head_that_litert_runs(name, old, new, shape, tmp_path):
    net, sizes = corpus.load(name).dequantized(), dict(zip(old, new))
    widths = {key: own["weight"].shape[-1] for key, own in net.weights.items() if "weight" in own}
    layers = [key for key in heads(net.graph) if widths[key] in sizes]
    net = net.replace_head([sizes[widths[key]] for key in layers], layers=layers)
    jaxnn.save(net, tmp_path / "a.tflite")
    x = np.float32(corpus.tflite_inputs(name)[0]) / 255
    assert run_litert((tmp_path / "a.tflite").read_bytes(), [x])[0].shape == shape


@pytest.mark.parametrize("mosaic", [False, True])
def test_augmented_boxes_stay_on_their_objects(mosaic, tmp_path):
    examples = datasets.read(datasets.boxes, write_yolo(tmp_path, train=20), "train").examples
    sampler = Mosaics((96, 96), (96, 64), 12, mirror=True, mosaic=mosaic)
    seen = 0
    for pixels, truth in sampler(examples, np.random.default_rng(0)):
        for box, label in zip(truth.boxes[truth.classes >= 0], truth.classes):
            x1, y1, x2, y2 = np.round(box + np.array([1, 1, -1, -1])).astype(int)
            assert (pixels[y1:y2, x1:x2].argmax(-1) == 2 * label).all()
            seen += 1
    assert seen > 30


@pytest.mark.usefixtures("_quick_compiles")
def test_a_head_that_cannot_be_trained_is_refused_before_the_data_are_read(tmp_path):
    lines = "Input x 0 1 x 0=8 1=8 2=3", "Split s 1 2 x a b"
    with pytest.raises(jaxnn.Error, match=r"no decoder fits.*a loss of your own"):
        finetune(jaxnn.load(write_model(tmp_path, *lines)), tmp_path / "missing")


def test_a_segmenter_learns_other_classes(tmp_path):
    for index, (photo, rows) in enumerate(scenes(20, 0)):
        mask = Image.new("L", photo.size)
        for label, *box in rows:
            mask.paste(label + 1, tuple(box))
        for name, picture in {"images": photo, "masks": mask}.items():
            (tmp_path / name).mkdir(exist_ok=True)
            picture.save(tmp_path / name / f"{index}.png")
    (tmp_path / "labels.txt").write_text("grass\nred\nblue\n")
    lines = "Convolution a 1 1 x a 0=8 1=1 5=1 6=24 9=1", "Convolution b 1 1 a y 0=5 1=1 5=1 6=40"
    (folder := tmp_path / "model").mkdir()  # Beside the dataset, it would take that one's labels.
    net = jaxnn.load(write_model(folder, "Input x 0 1 x 0=40 1=30 2=3", *lines), seed=0)
    net = jaxnn.tasks.describe(net, mean=128, norm=1 / 64)
    report = evaluate(finetune(net, tmp_path, epochs=3, batch_size=1, rate=0.1), tmp_path)
    assert (list(report["classes"]), report["miou"] > 0.8) == (["grass", "red", "blue"], True)


def test_an_upscaler_that_crops_learns_from_photos_alone(jaxnn_command, tmp_path):
    lines = "Convolution c 1 1 x a 0=12 1=3 5=1 6=324", "PixelShuffle p 1 1 a y 0=2"
    model = write_model(tmp_path, "Input x 0 1 x", *lines)
    jaxnn.save(jaxnn.load(model, seed=0), model)
    (tmp_path / "photos").mkdir()
    for index, (photo, _) in enumerate(scenes(60, 0)):
        photo.save(tmp_path / "photos" / f"{index}.png")
    options = "--size photo --mean 128 --norm 1/128 --rate 0.1 --epochs 3 --batch-size 1"
    result = jaxnn_command("finetune", model, "photos", "-o", "a.param", *options.split())
    before, after = map(float, re.findall(r"PSNR \w+: ([\d.]+)", result.out))
    assert after > before + 8


@pytest.mark.parametrize("count", [1, 3, 12, 13, 29])
def test_batches_keep_their_order_or_with_a_seed_repeat_their_shuffle(count):
    def sampler(examples, rng):
        return (np.array([number, rng.random() if rng else 0]) for number, _ in examples)

    examples = [(number, None) for number in range(count)]
    plain = list(Batches(examples, sampler, 3))
    assert np.concatenate(plain)[:, 0].tolist() == list(range(count))
    first, second = (np.stack(list(Batches(examples, sampler, 3, (7,)))) for _ in range(2))
    assert first.shape == (len(plain), 3, 2)
    assert np.array_equal(first, second)
    assert set(first[..., 0].ravel()) == set(range(count))
    assert len(set(first[..., 1].ravel())) == first[..., 1].size
