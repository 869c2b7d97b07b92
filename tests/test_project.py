"""The project's own structure and docs."""

import graphlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import grimp

from jaxnn.core import Op

ROOT = Path(__file__).parent.parent


def test_imports_point_one_way():
    program = (
        "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_no_module_imports_itself_through_others():
    graph = grimp.build_graph("jaxnn", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_the_tables_of_layers_and_operators_are_current():
    script = runpy.run_path(str(ROOT / "docs" / "layers.py"))
    for path, text in script["pages"]().items():
        assert path.read_text(encoding="utf-8") == text


def test_only_a_formats_own_code_asks_which_format_a_graph_has():
    asks = re.compile(
        r"\b(NCNN|TFLITE|(Ncnn|Tflite)Dialect)\b|dialect\.name\b|(if|not) \w+\.tensors[: ]"
    )
    for path in (ROOT / "jaxnn").rglob("*.py"):
        if {"formats", "convert", "ncnn", "tflite"}.isdisjoint(path.relative_to(ROOT).parts):
            assert not asks.search(path.read_text(encoding="utf-8")), path


def test_an_op_has_few_members():
    assert len([name for name in vars(Op) if not name.startswith("_")]) <= 10
