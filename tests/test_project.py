"""The project's own structure and docs."""

import runpy
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_imports_point_one_way():
    program = (
        "from importlinter.cli import lint_imports; raise SystemExit(lint_imports(no_cache=True))"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == 0


def test_the_tables_of_layers_and_operators_are_current():
    script = runpy.run_path(str(ROOT / "docs" / "layers.py"))
    for path, text in script["pages"]().items():
        assert path.read_text(encoding="utf-8") == text
