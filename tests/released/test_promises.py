"""Programs keep working, and stored data keeps opening. `record.py` wrote what a release had."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxnn
from tests.oracle import assert_close, run_ncnn
from tests.released import record

RELEASES = [path.parent for path in Path(__file__).parent.glob("*/interface.json")]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@pytest.fixture
def saved(release, tmp_path):
    return shutil.copytree(release, tmp_path / "saved")


NEW_DEFAULTS = {
    ("jaxnn.quantize", "method"): "'auto'",
    ("jaxnn.int8.distill", "rate"): "None",
    ("jaxnn.distill", "rate"): "None",
}
"""Changed on purpose. The old value is still taken."""


def assert_same_weights(net, expected, tolerance=1e-4):
    for ours, theirs in zip(*map(jax.tree.leaves, (net, expected)), strict=True):
        assert_close(ours, theirs, tolerance)


@each_release
def test_every_public_name_takes_the_arguments_that_it_took(release):
    for path, released in json.loads((release / "interface.json").read_text()).items():
        present = record.arguments(record.resolve(path))
        if released is None:
            continue
        released = [[*each[:2], NEW_DEFAULTS.get((path, each[0]), each[2])] for each in released]
        positional = [each for each in released if each[1].startswith("POSITIONAL")]
        assert present[: len(positional)] == positional, path
        assert all(each in present for each in released), path
        added = [each for each in present if each not in released]
        assert all(default != "_empty" for _, _, default in added), path


@each_release
def test_every_command_takes_the_arguments_and_flags_that_it_took(release):
    present = record.flags()
    for command, released in json.loads((release / "flags.json").read_text()).items():
        for key, (spellings, _) in released.items():
            assert set(spellings) <= set(present[command][key][0]), (command, key)
        required = {key for key, (_, needed) in present[command].items() if needed}
        assert all(key in released and released[key][1] for key in required), command


@each_release
def test_a_checkpoint_resumes_to_the_weights_that_the_release_reached(saved, release):
    net = jaxnn.load(saved / "model.param")
    history = jaxnn.fit(
        net, record.BATCHES, record.loss, epochs=3, checkpoints=saved / "checkpoints"
    )
    released = json.loads((release / "checkpoints/2/about/metadata").read_text())
    assert history.losses[:2] == released["history"]["losses"]
    assert_same_weights(net, jaxnn.load(saved / "three_epochs.param"), 1e-6)


@each_release
def test_an_interrupted_finetune_resumes(saved, release):
    record.write_photos(saved / "photos")
    for path in saved.glob("tuned.*"):
        if path.is_file():
            path.unlink()
    result = subprocess.run(
        [sys.executable, "-m", "jaxnn", *record.FINETUNE.split()],
        cwd=saved,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "epoch" not in result.stderr  # Both were done.
    assert (saved / "tuned.bin").read_bytes() == (release / "tuned.bin").read_bytes()
    assert not (saved / "tuned.param.checkpoints").exists()


@each_release
def test_a_table_gives_the_int8_model_that_it_was_saved_from(saved):
    net = jaxnn.quantize(jaxnn.load(saved / "model.param"), table=saved / "int8.table")
    assert_same_weights(net.dequantized(), jaxnn.load(saved / "int8.param").dequantized())
    x = record.BATCHES[0][0]
    assert_close(net(x), *run_ncnn(saved / "int8.param", {"data": x}, ["prob"]))


@each_release
def test_labels_keep_what_looks_like_a_number_before_a_name(saved):
    net = jaxnn.load(saved / "tuned.param")
    assert net.metadata["labels"] == record.CLASSES
    assert np.shape(net(record.BATCHES[0][0])) == (len(record.CLASSES),)


@pytest.mark.parametrize("name", ["described.param", "described.tflite"])
def test_a_description_is_read_whole(name):
    assert jaxnn.load(Path(__file__).parent / "90edd8c" / name).metadata == record.DESCRIPTION
