import json
import shutil
import time

import jax
import numpy as np
import pytest
from PIL import Image

import jaxnn
from jaxnn import image
from jaxnn.cli import notices
from jaxnn.layers.boxes import iou
from tests import corpus
from tests.oracle import assert_close, needs_data, normal, run_ncnn, write_model
from tests.test_detection import ASTRONAUT
from tests.test_image import noise

pytestmark = pytest.mark.usefixtures("_quick_compiles")


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "photos").mkdir()
    Image.fromarray(noise(20, 30)).save(path := tmp_path / "photos" / "a.PNG")
    return path


def test_top_classes_have_ncnns_scores_and_harmless_labels(jaxnn_command, model, photo):
    model.with_name("labels.txt").write_text("".join(f"[bold]\x1b[2J{i}\n" for i in range(5)))
    options = "--mean", "1,2,3", "--norm", "1/255", "--bgr", "--top", "2"
    (report,) = json.loads(jaxnn_command("run", model, photo, *options, "--json").out)
    x = image.normalize(image.resize(noise(20, 30), (8, 8)), (1, 2, 3), 1 / 255, order="bgr")
    (expected,) = run_ncnn(model, {"data": x}, ["prob"])
    assert_close([item["score"] for item in report["classes"]], np.sort(expected)[:-3:-1])
    result = jaxnn_command("run", model, photo, *options)
    assert rf"[bold]\x1b[2J{expected.argmax()}" in result.out
    assert "8x8, BGR, (pixel - 1,2,3) * 0.00392157" in result.err


def test_a_bad_photo_is_reported_and_the_others_are_run(jaxnn_command, model, photo):
    for name in ("0 broken.jpg", ".hidden.jpg", "Thumbs.db"):
        photo.with_name(name).write_bytes(b"junk")
    np.save(photo.with_name("z.npy"), normal(3, 9, 9))
    result = jaxnn_command("run", model, photo.parent, "--norm", "1", "--json")
    assert result.failed
    assert "0 broken.jpg: is not an image" in result.err
    assert [list(report)[1] for report in json.loads(result.out)] == ["error", "classes", "classes"]


def test_an_output_image_is_saved_in_the_inputs_scale(jaxnn_command, photo, tmp_path):
    model = write_model(tmp_path, "Input x 0 1 x", "Interp up 1 1 x y 0=1 1=2.0 2=2.0")
    shutil.copy(photo, photo.with_suffix(".bmp"))
    options = "--size", "photo", "--bgr", "--mean", "9,8,7", "--norm", "0.1", "-o", "out"
    assert not jaxnn_command("run", model, photo.parent, *options).failed
    first, second = (image.load(path) for path in (tmp_path / "out").iterdir())
    np.testing.assert_array_equal([first[::2, ::2], second[::2, ::2]], [noise(20, 30)] * 2)


def test_several_inputs_and_outputs_go_through_npz_files(jaxnn_command, tmp_path):
    model = write_model(tmp_path, "Input in 0 2 a b", "Noop swap 2 2 b a ../y z")
    np.savez(tmp_path / "in.npz", a=normal(2, 3), b=normal(4))
    assert "arr_0: ../y (4,)" in jaxnn_command("run", model, "in.npz").out
    assert_close(np.load(tmp_path / "jaxnn-output" / "in.out.npz")["arr_1"], normal(2, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "give one, as in --size 224"),
        (["--size", "big"], "--size must be like"),
        (["--size", "8", "--mean", "0,5"], "--mean must be one number or three"),
        (["--size", "8", "--labels", "none.txt"], "none.txt: No such file"),
        (["missing.jpg"], "missing.jpg: No such file"),
    ],
)
def test_a_mistake_is_one_message(jaxnn_command, photo, tmp_path, options, message):
    result = jaxnn_command("run", write_model(tmp_path, "Input x 0 1 x"), photo, *options)
    assert result.failed
    assert message in result.err


@needs_data
@pytest.mark.parametrize("name", ["yolo_fastest_1_1", "nanodet_m"])
def test_a_detector_boxes_the_person(jaxnn_command, name):
    recipe = corpus.MANIFEST[name]["preprocess"]
    options = [f"--{key}={','.join(map(str, recipe[key]))}" for key in ("mean", "norm")]
    options += ["--size", "320", "--json"] + ["--bgr"] * (recipe["order"] == "bgr")
    photo = corpus.FOLDER / "images" / "astronaut.jpg"
    (report,) = json.loads(jaxnn_command("run", corpus.path(name), photo, *options).out)
    assert iou(np.array(report["detections"][0]["box"]), ASTRONAUT) > 0.7
    assert (image.load(report["saved"]) != image.load(photo)).any()


def test_compiling_is_announced_once_and_only_while_it_goes_on(monkeypatch, capsys):
    def slow(x):
        time.sleep(0.3)
        return x

    monkeypatch.setattr(notices, "PATIENCE_SECONDS", 0)
    with notices.compile_notice():
        slow(0)
        assert not capsys.readouterr().err
        for size in 1, 2:
            jax.jit(slow)(np.ones(size))
    assert tuple(capsys.readouterr()) == ("", "compiling...\n")


def test_photos_of_many_sizes_keep_their_order_and_their_own_errors(jaxnn_command, tmp_path, photo):
    model = write_model(tmp_path, "Input x 0 1 x", "Pooling p 1 1 x y 0=0 1=9 2=9 5=1")
    sizes = [(20, 30), (4, 4), (20, 30), (31, 18), (45, 27), (9, 40)]
    for index, size in enumerate(sizes):
        Image.fromarray(noise(*size)).save(photo.with_name(f"{index}.png"))
    photo.write_bytes(b"junk")
    options = "--size", "photo", "--norm", "1", "--task", "arrays", "--json"
    reports = json.loads(jaxnn_command("run", model, photo.parent, *options).out)
    expected = [{"y": [3, h // 9, w // 9]} if h >= 9 else None for h, w in sizes]
    assert [report.get("shapes") for report in reports] == [*expected, None]
    assert "needs a larger input" in reports[1]["error"]
    assert "a.PNG" in reports[-1]["error"]


def test_an_early_file_that_declares_its_channels_first_has_its_size(
    jaxnn_command, photo, tmp_path
):
    model = write_model(tmp_path, "Input x 0 1 x 0=3 1=12 2=16", "ReLU r 1 1 x y")
    assert "input: 16x12, RGB" in jaxnn_command("run", model, photo, "--task", "arrays").err


@pytest.mark.parametrize("shape", [(1, 6, 5), (1, 8, 8, 4)])
def test_a_model_that_takes_no_photo_asks_for_an_array(jaxnn_command, photo, shape):
    net = jaxnn.from_jax(lambda x: x + 1, np.zeros(shape, np.float32), format="tflite")
    jaxnn.save(net, "a.tflite")
    message = f"takes {shape}, which is no photo: pass a .npy"
    assert message in jaxnn_command("run", "a.tflite", photo).err
