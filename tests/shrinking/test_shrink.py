import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import jaxnn
from jaxnn.cli.demo import FILES
from jaxnn.formats.ncnn.runtime import Ncnn
from jaxnn.shrinking import judge, timing, workshop
from jaxnn.shrinking.ledger import Ledger
from jaxnn.shrinking.limits import Limits
from jaxnn.tasks.finetuning.plan import Plan
from jaxnn.training import deadline
from tests.pruning.models import prunable, write_shades

MODEL = FILES / "digits.param", "--norm", "1/255"


def test_the_figures_are_those_of_the_written_file(jaxnn_command, digits, real_times):
    result = jaxnn_command("shrink", *MODEL, digits, "-o", "a.param", "--max-bytes=70K", "--json")
    rows = json.loads(result.out)
    (chosen,) = (row for row in rows if row["chosen"])
    assert not result.failed
    assert [rows[0]["name"], rows[0]["missed"], chosen["name"]] == ["source", ["bytes"], "int8"]
    assert all(row["ms"] > 0 for row in rows)
    assert chosen["bytes"] == sum(Path(name).stat().st_size for name in ("a.param", "a.bin"))
    for split, row in ("val", chosen), ("test", chosen["held_out"]):
        report = jaxnn.tasks.evaluate(jaxnn.load("a.param"), digits, split=split, runtime=True)
        assert row["accuracy"] == report["accuracy"]
    assert chosen["held_out"]["examples"] == 50
    assert "int8 (chosen)" in "".join(ElementTree.parse("a.param.shrink.svg").getroot().itertext())
    assert not Path("a.param.checkpoints").exists()


def test_a_net_is_pruned_into_an_arena_on_examples_apart_and_resumes(
    reader, digits, tmp_path, monkeypatch
):
    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    seen, train, score = {"trained": []}, Plan.train, judge.Judge.score

    def training(plan, *arguments):
        seen["trained"].append({path for path, _ in plan.training.examples})
        return train(plan, *arguments)

    def scoring(self, net, dataset):
        if seen["trained"] and seen.setdefault("stops", [0]):
            seen["stops"].clear()
            raise deadline.TimeIsUp
        seen[dataset.examples[0][0].parts[-3]] = {path for path, _ in dataset.examples}
        return score(self, net, dataset)

    monkeypatch.setattr(Plan, "train", training)
    monkeypatch.setattr(judge.Judge, "score", scoring)
    monkeypatch.setattr("jaxnn.shrinking.search._is_close", lambda x, *_: x.drop < 10)
    options = {"max_ram": "8K", "epochs": 1, "checkpoints": tmp_path / "work", "keep_size": True}
    with pytest.raises(jaxnn.Error, match=r"time was up .* stays in .*work"):
        jaxnn.shrink(reader, digits, output := tmp_path / "a.tflite", **options)
    assert not output.exists()
    result = jaxnn.shrink(reader, digits, output, **options)
    (trained,) = seen["trained"]
    assert [len(trained), len(seen["val"]), len(seen["test"])] == [160, 60, 50]
    assert len(trained | seen["val"] | seen["test"]) == 270
    assert result.chosen.name.endswith("of the blobs, trained, int8")
    micro.Interpreter.from_file(str(output), arena_size=8000).invoke()
    assert "TFLite Micro arena" in str(result)


def test_a_machine_whose_speed_drifts_changes_no_time(reader, tmp_path, monkeypatch):
    fed, ledger = (reader, {"image": np.zeros((1, 12, 12), np.float32)}), Ledger(tmp_path)

    def timed(slowness):
        seconds = np.multiply([3e-3, 2e-3, 8e-3, 5e-3], slowness)
        monkeypatch.setattr(timing, "race", lambda calls, _: dict(zip(calls, seconds)))
        return timing.milliseconds(fed, fed, ledger)

    # A change beyond a factor of 2 is not trusted.
    assert list(map(timed, [1, 1.5, 0.5, 10])) == pytest.approx([2, 2, 2, 10])


def test_a_smaller_input_is_declared_by_the_file(tmp_path):
    net, data = prunable(tmp_path), write_shades(tmp_path / "shades")
    most = net.summary((3, 16, 16)).flops / 1e6 / 2
    result = jaxnn.shrink(net, data / "dark", tmp_path / "a.onnx", size=(16, 16), max_ms=most)
    assert result.chosen.name == "input 8x8, fp32"
    assert jaxnn.load(tmp_path / "a.onnx").input_shapes == ((1, 3, 8, 8),)
    assert "agreement" in result.as_json()[0]


def test_a_budget_that_cannot_be_met_writes_nothing(jaxnn_command, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(Plan, "train", None)
    monkeypatch.setattr(workshop, "distilled", None)
    result = jaxnn_command("shrink", *MODEL, digits, "-o", "a.param", "--max-bytes", "1K")
    assert result.failed
    assert "'int8' takes 62,012 bytes, over --max-bytes 1000" in result.err
    assert "Even with all removed" in result.err
    assert "misses" in result.out
    assert not list(tmp_path.iterdir())


def test_a_search_that_is_out_of_time_writes_the_best_so_far(jaxnn_command, digits):
    arguments = "shrink", *MODEL, digits, "-o", "a.param", "--max-drop=5", "--minutes=1e-9"
    with pytest.warns(UserWarning, match="time was up .* stays in a.param.checkpoints"):
        assert "Chosen: source" in jaxnn_command(*arguments).out
    assert Path("a.bin").read_bytes() == (FILES / "digits.bin").read_bytes()
    assert list(Path("a.param.checkpoints").glob("*/measured.json"))


def test_a_model_of_integers_goes_on_taking_those(reader, digits, tmp_path):
    jaxnn.save(reader, tmp_path / "a.tflite")
    floats, xs = jaxnn.load(tmp_path / "a.tflite"), np.load(FILES / "held_out.npz")["pixels"][:8]
    xs = np.float32(xs / 16).reshape(-1, 1, 12, 12, 1)
    int8 = jaxnn.quantize(floats, xs, method="minmax", io_type="int8")
    result = jaxnn.shrink(int8, digits, tmp_path / "b.tflite", max_bytes="45K")
    assert [each.name for each in result.candidates][-2:] == ["int8", "int4"]
    assert not any("fp" in each.name for each in result.candidates)
    saved = jaxnn.load(tmp_path / "b.tflite").graph
    assert saved.tensor(saved.inputs[0]).dtype == "int8"


def test_arrays_are_compared_with_the_source_and_too_few_are_named(reader, tmp_path):
    for n, x in enumerate(np.load(FILES / "held_out.npz")["pixels"][:20]):
        np.save(tmp_path / f"{n}.npy", np.float32(x / 16))
    with pytest.warns(UserWarning, match="too small to tell `max_drop=1` from noise: with 3 "):
        result = jaxnn.shrink(reader, tmp_path, tmp_path / "a.param", max_bytes=2e5, max_drop=1)
    assert result.chosen.metric == 1
    assert "<svg" in result._repr_html_()


def test_a_contests_test_split_does_not_judge(reader, digits, tmp_path):
    data = shutil.copytree(digits, tmp_path / "data", ignore=shutil.ignore_patterns("test"))
    shutil.copytree(digits / "test" / "3", data / "test")
    result = jaxnn.shrink(reader, data, tmp_path / "a.param", max_bytes="1M")
    assert result.as_json()[0]["held_out"]["examples"] == 30


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give a budget: any of --max-bytes 300K, --max-ms 5"),
        (["--max-bytes", "0,3M"], "--max-bytes must be a size such as 300K"),
        (["--max-ram", "0"], "--max-ram must be a size"),
        (["--max-drop", "-1"], "--max-drop must be a number above 0"),
        (["--max-ms", "nan"], "--max-ms must be a number above 0"),
        (["--max-ms", "5"], "--max-ms: needs ncnn, which is not installed: pip install ncnn"),
        (["--max-drop", "1", "--io-type", "int8"], "has only the scheme 'int8'"),
    ],
)
def test_a_mistake_is_one_message(jaxnn_command, digits, monkeypatch, arguments, message):
    monkeypatch.setattr(Ncnn, "installed", classmethod(lambda _: False))
    result = jaxnn_command("shrink", *MODEL, digits, "-o", "a.param", *arguments)
    assert result.failed
    assert message in result.err


@pytest.mark.parametrize("text", ["300K", "300kB", "0.3M", "300000", " 300 kb", ".3MB", 3e5])
def test_a_size_has_many_spellings(text):
    assert Limits.of(text, None, None, None).bytes == 300_000
