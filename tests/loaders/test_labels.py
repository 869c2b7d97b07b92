"""Lists of labels as people save them, and where a model's own are written."""

import json

import numpy as np
import pytest

import jaxnn
from tests.loaders.tflite_models import classifier, with_labels
from tests.oracle import normal

NAMES = ("ant", "bee", "cow boy", "dog", "eel")


@pytest.mark.parametrize(
    "text",
    [
        "ant\n\nbee\n\ncow boy\n\ndog\n\neel\n\n",
        "\nant\r\nbee\r\ncow boy\r\ndog\r\neel",
        "label\nant\nbee\ncow boy\ndog\neel\n",
        "# My classes\nant\nbee\ncow boy\ndog\neel\n",
        "background\nant\nbee\ncow boy\ndog\neel\n",
        "0 ant\n1 bee\n2 cow boy\n3 dog\n4 eel\n",
        "0: ant\n2: cow boy\n1: bee\n3: dog\n4: eel\n",
        "1\tant\n2\tbee\n3\tcow boy\n4\tdog\n5\teel\n",
        "index,name\n0,ant\n1,bee\n2,cow boy\n3,dog\n4,eel\n",
    ],
)
def test_a_list_gives_each_class_its_name(model, text):
    model.with_name("labels.txt").write_bytes(text.encode())
    assert jaxnn.load(model).metadata["labels"] == NAMES


def test_a_blank_line_keeps_its_place_if_the_count_needs_it(model):
    model.with_name("labels.txt").write_text("ant\n\ncow\ndog\neel\n")
    assert jaxnn.load(model).metadata["labels"] == ("ant", "", "cow", "dog", "eel")


def test_a_count_that_is_not_the_outputs_is_a_warning_with_both(jaxnn_command, model, tmp_path):
    np.save(tmp_path / "x.npy", normal(3, 8, 8))
    (tmp_path / "names.txt").write_text("ant\nbee\ncow\ndog\n")
    with pytest.warns(UserWarning, match="4 labels for 5 classes"):
        jaxnn_command("run", model, "x.npy", "--labels", "names.txt")
    (tmp_path / "names.txt").write_text("name\n" + "\n\n".join(NAMES))
    (report,) = json.loads(jaxnn_command("run", model, "x.npy", "--labels=names.txt", "--json").out)
    assert all(item["label"] == NAMES[item["class"]] for item in report["classes"])


@pytest.mark.parametrize("stale", ["labels.txt", "a.labels.txt"])
@pytest.mark.parametrize("command", ["convert", "convert from TFLite", "quantize"])
def test_a_derived_model_has_its_sources_labels(jaxnn_command, model, tmp_path, command, stale):
    model.with_name("model.labels.txt").write_text("\n".join(NAMES))
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / stale).write_text("v\nw\nx\ny\nz\n")
    if command == "quantize":
        np.save(tmp_path / "x.npy", normal(3, 8, 8))
        result = jaxnn_command("quantize", model, "x.npy", "-o", "out/a.param")
    elif command == "convert":
        result = jaxnn_command("convert", model, "out/a.param")
    else:
        source = classifier("float32").write(tmp_path / "m.tflite")
        source.write_bytes(with_labels(source.read_bytes(), "\n".join(NAMES)))
        result = jaxnn_command("convert", source, "out/a.param")
    assert not result.failed
    assert jaxnn.load(tmp_path / "out" / "a.param").metadata["labels"] == NAMES


def test_two_models_of_one_name_keep_their_own_labels(model, tmp_path):
    model.with_name("model.labels.txt").write_text("\n".join(NAMES))
    other = classifier("float32").write(tmp_path / "r.tflite")
    jaxnn.save(jaxnn.load(model), tmp_path / "r.param")
    assert "labels" not in jaxnn.load(other).metadata
    (tmp_path / "r.labels.txt").write_text("v\nw\nx\ny\nz\n")
    jaxnn.save(jaxnn.load(model), tmp_path / "r.param")
    assert jaxnn.load(other).metadata["labels"] == tuple("vwxyz")
    assert jaxnn.load(tmp_path / "r.param").metadata["labels"] == NAMES


def test_a_net_without_labels_warns_of_those_that_it_will_be_given(net, model):
    model.with_name("model.labels.txt").write_text("\n".join(NAMES))
    with pytest.warns(UserWarning, match=r"will be loaded with those of model\.labels\.txt"):
        jaxnn.save(net, model)
