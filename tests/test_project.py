"""The project's own structure, docs and examples."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np

import jaxnn

ROOT = Path(__file__).parent.parent


def test_imports_point_one_way():
    program = (
        "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_the_table_of_layers_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "layers.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"]()


def test_the_example_trains_the_demo_model(tmp_path):
    runpy.run_path(str(ROOT / "examples" / "train_demo_model.py"))["main"](tmp_path)
    data = np.load(tmp_path / "held_out.npz")
    guesses = jaxnn.load(tmp_path).compile(batched=True)(data["pixels"] / 16).argmax(1)
    assert np.mean(guesses == data["labels"]) > 0.95
