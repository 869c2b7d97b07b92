"""Runs the benchmark of each target, and writes its row of the table in `docs/performance.md`.

Usage: python bench/targets.py [SCRIPT...], such as `latency`. By default, all.

The peers are ncnn, ai-edge-litert, onnxruntime, torch and ultralytics. A row that fails is left as
it was. Linux only.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
from harness import cores, processor

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
ROW = re.compile(r"^(\|.*\| `(\w+)\.(\w+)` \|)[^|\n]*\|[^|\n]*\|$", re.MULTILINE)
"""The table says which benchmarks there are: a row ends in a function, a ratio and a machine."""


def measured(script: str, function: str) -> list[float] | None:
    """In a fresh process, since some set the number of devices or take a peak of memory."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "ratio.json")
        code = f"import json, {script}; json.dump({script}.{function}(), open({str(path)!r}, 'w'))"
        if subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent).returncode:
            return None
        found = json.loads(path.read_bytes())
    return found if isinstance(found, list) else [found]


if __name__ == "__main__":
    rows, failed = list(ROW.finditer(PAGE.read_text(encoding="utf-8"))), []
    if unknown := set(sys.argv[1:]) - {row[2] for row in rows}:
        raise SystemExit(f"No target has the script {', '.join(sorted(unknown))}.")
    for row in (row for row in rows if row[2] in (sys.argv[1:] or [row[2]])):
        if not (ratios := measured(row[2], row[3])):
            failed.append(f"{row[2]}.{row[3]}")
            continue
        machine = f"{processor()}, {cores()} cores, jax {jax.__version__}"
        print(new := f"{row[1]} {'; '.join(f'{x:.2f}' for x in ratios)} | {machine} |", flush=True)
        PAGE.write_text(PAGE.read_text(encoding="utf-8").replace(row[0], new), encoding="utf-8")
    sys.exit(f"These failed: {', '.join(failed)}." if failed else 0)
