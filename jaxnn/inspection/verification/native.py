"""Every blob as the file's own runtime computes it, in a process that is free to crash."""

import json
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxnn.core import Graph, Job
from jaxnn.inspection.verification.reference import Blobs, Reference
from jaxnn.net import Net, unpack

PATIENCE = 600
"""The seconds after which a runtime is taken to hang."""
_CHILD = Path(__file__).with_name("child.py")
_MOST_CHARACTERS = 400


def from_runtime(
    net: Net, feeds: Blobs, ours: Blobs, frames: Sequence[Blobs], *, as_loaded: bool
) -> Reference:
    """Runs the file that the net was just loaded from, or else a saved copy of the net.

    It runs on some earlier `frames` first.
    """
    graph, weights = unpack(net)
    with tempfile.TemporaryDirectory(prefix="jaxnn-") as folder:
        job = graph.dialect.job((graph, weights), graph.computed, Path(folder), as_loaded=as_loaded)
        blobs, failure = _run(graph, job, [*frames, feeds], Path(folder))
        files = {name: Path(folder, f"earlier{n}.npy") for n, name in enumerate(graph.outputs)}
        earlier = {
            n: graph.tensor(n).dequantize(np.load(f)) for n, f in files.items() if f.exists()
        }
    for name, x in blobs.items():
        x = graph.tensor(name).dequantize(x)
        # A Mat of ncnn's knows only the size of its elements.
        blobs[name] = x.view(ours[name].dtype) if x.itemsize == ours[name].itemsize else x
    return Reference(job.title, blobs, failure=failure, exact=True, earlier=earlier)


def _run(graph: Graph, job: Job, frames: Sequence[Blobs], folder: Path) -> tuple[Blobs, str | None]:
    """The blobs that the runtime got to, and why it got no further."""
    names = [name for name in graph.computed if name in job.keys]
    for n, name in enumerate(feeds := frames[-1]):
        np.save(
            folder / f"feed{n}.npy",
            graph.tensor(name).quantize(np.stack([each[name] for each in frames])),
        )
    runtime = graph.dialect.runtime
    parts = runtime.__module__.split(".")
    packages = ["jaxnn", *(".".join(parts[:depth]) for depth in range(1, len(parts)))]
    request = {
        "runtime": f"{runtime.__module__}:{runtime.__name__}",
        "packages": {name: list(sys.modules[name].__path__) for name in packages},
        "files": [file and str(file) for file in job.files],
        "options": job.exact_options,
        "feeds": [job.keys[name] for name in feeds],
        "outputs": [job.keys[name] for name in graph.outputs if frames[1:]],
        "frames": len(frames),
        "blobs": [job.keys[name] for name in names],
    }
    (folder / "job.json").write_text(json.dumps(request))
    ending, log = _run_child(folder)
    files = {name: folder / f"blob{n}.npy" for n, name in enumerate(names)}
    blobs = {name: np.load(file) for name, file in files.items() if file.exists()}
    if len(blobs) == len(names) and not ending:
        return blobs, None
    refusal = folder / "refusal"
    failure = refusal.read_text(encoding="utf-8") if refusal.exists() else f"{job.title} {ending}"
    if not (folder / "opened").exists():
        failure += "" if refusal.exists() else " as it loads the model"
    elif runtime.runs_lazily and len(blobs) < len(names):
        failure += f" in {next(node for node in graph.nodes if names[len(blobs)] in node.outputs)}"
    return blobs, textwrap.shorten(f"{failure}: {log}" if log else failure, _MOST_CHARACTERS)


def _run_child(folder: Path) -> tuple[str | None, str]:
    """How it ended, if badly, and the last things that it said."""
    command = [sys.executable, "-P", str(_CHILD), str(folder)]
    try:
        child = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE
        )
    except subprocess.TimeoutExpired:
        return f"gives no answer within {PATIENCE} seconds", ""
    lines = child.stderr.decode(errors="backslashreplace").splitlines()
    log = "; ".join([line.strip() for line in lines if line and not line.startswith("INFO:")][-3:])
    if child.returncode < 0:
        return f"crashes ({signal.strsignal(-child.returncode)})", log
    return f"crashes (exit status {child.returncode})" if child.returncode else None, log
