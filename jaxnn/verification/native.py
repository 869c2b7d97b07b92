"""Every blob as the file's own runtime computes it, in a process that is free to crash."""

import json
import signal
import struct
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from jaxnn.files import load, save
from jaxnn.graph import Graph, unique_keys
from jaxnn.loaders import identify, ncnn
from jaxnn.loaders.identify import Format
from jaxnn.loaders.tflite import from_bundle, other_signatures
from jaxnn.loaders.tflite.schema import children
from jaxnn.net import Net, unpack
from jaxnn.runtimes import Key, LiteRT, Ncnn, Runtime
from jaxnn.verification.reference import Blobs, Reference, computed, real_values

PATIENCE = 600
"""The seconds after which a runtime is taken to hang."""
_CHILD = Path(__file__).with_name("child.py")
_MOST_CHARACTERS = 400
_ONLY_IN_XNNPACK = {"Convolution2DTransposeBias"}
_OUTPUTS_SLOT = 8
"""Where the vtable of a TFLite subgraph has its outputs."""


@dataclass(frozen=True)
class _Job:
    name: str
    files: Sequence[Path | None]
    keys: Mapping[str, Key]
    """What the runtime calls each of the net's blobs."""
    options: Mapping[str, Any]


def runtime_of(graph: Graph) -> type[Runtime]:
    return LiteRT if graph.tensors else Ncnn


def from_runtime(net: Net, feeds: Blobs, ours: Blobs, *, as_loaded: bool) -> Reference:
    """Runs the file that the net was just loaded from, or else a saved copy of the net."""
    graph, _ = unpack(net)
    with tempfile.TemporaryDirectory(prefix="jaxnn-") as temporary:
        folder = Path(temporary)
        job = (_litert_job if graph.tensors else _ncnn_job)(net, folder, as_loaded)
        blobs, failure = _run(graph, job, feeds, folder)
    for name, x in blobs.items():
        if graph.tensors:
            blobs[name] = real_values(graph, name, x)
        elif x.itemsize == ours[name].itemsize:  # A Mat knows only the size of its cells.
            blobs[name] = x.view(ours[name].dtype)
    return Reference(job.name, blobs, failure=failure, exact=True)


def _ncnn_job(net: Net, folder: Path, as_loaded: bool) -> _Job:
    graph, arrays = unpack(net)
    path = Path(graph.source)
    keys: dict[str, Key] = {name: name for name in graph.blobs}
    if not as_loaded:
        # Under the net's own names, which never repeat, and without rounding what was trained.
        path = folder / "net.param"
        save(Net(replace(graph, spellings=()), arrays), path, storage="fp32")
    elif identify.model_format(path) is Format.NCNN_TEXT:
        # By index, since a name may be repeated or not be Unicode.
        names = (name for node in graph.nodes for name in (*node.inputs, *node.outputs))
        keys = {name: index for index, name in enumerate(dict.fromkeys(names))}
    # Light mode frees blobs, and Winograd's convolution has ten times the rounding error.
    options = {"lightmode": False, "use_winograd_convolution": False}
    if graph.is_quantized:  # On x86, packed int8 depthwise layers use a reciprocal of 12 bits.
        options["use_packing_layout"] = False
    return _Job(Ncnn.name, [path, ncnn.weights_path(path) if arrays else None], keys, options)


def _litert_job(net: Net, folder: Path, as_loaded: bool) -> _Job:
    graph = in_file = unpack(net)[0]
    path = folder / "net.tflite"
    if not as_loaded:
        save(
            net.cut(net.outputs, net.inputs) if other_signatures(graph) else net,
            path,
            storage="fp32",
        )
        in_file = unpack(load(path))[0]  # Names that repeat may now be numbered otherwise.
    data = _flatbuffer(Path(in_file.source))
    main = tflite.Model.GetRootAs(data, 0).Subgraphs(0)
    names = unique_keys(table.Name() or b"tensor" for table in children(main, "Tensors"))
    indices = {name: index for index, name in enumerate(names)}
    pairs = zip(*([*g.inputs, *computed(g)] for g in (graph, in_file)), strict=True)
    keys = {name: indices[name_in_file] for name, name_in_file in pairs}
    path.write_bytes(_with_outputs(data, main, [keys[name] for name in computed(graph)]))
    reference = _ONLY_IN_XNNPACK.isdisjoint(node.op.kind for node in graph.nodes)
    name = LiteRT.name if reference else f"{LiteRT.name} (XNNPACK)"
    return _Job(name, [path], keys, {"reference": reference})


def _flatbuffer(path: Path) -> bytes:
    file = next(each for each in (path, *path.parents) if each.is_file())
    if identify.model_format(file) is Format.BUNDLE:
        return from_bundle(file.read_bytes(), "/".join(path.parts[len(file.parts) :]))
    return file.read_bytes()


def _with_outputs(data: bytes, subgraph: Any, outputs: Sequence[int]) -> bytearray:
    """The same file with a new list of outputs appended, as XNNPACK keeps no other tensor."""
    result = bytearray(data + bytes(-len(data) % 4))
    field = subgraph._tab.Pos + subgraph._tab.Offset(_OUTPUTS_SLOT)
    struct.pack_into("<I", result, field, len(result) - field)
    return result + struct.pack(f"<I{len(outputs)}i", len(outputs), *outputs)


def _run(graph: Graph, job: _Job, feeds: Blobs, folder: Path) -> tuple[Blobs, str | None]:
    """The blobs that the runtime got to, and why it got no further."""
    names = computed(graph)
    for n, (name, x) in enumerate(feeds.items()):
        tensor = graph.tensors.get(name)
        np.save(folder / f"feed{n}.npy", tensor.integers(x) if tensor and tensor.quantized else x)
    request = {
        "runtime": runtime_of(graph).__name__,
        "files": [file and str(file) for file in job.files],
        "options": job.options,
        "feeds": [job.keys[name] for name in feeds],
        "blobs": [job.keys[name] for name in names],
    }
    (folder / "job.json").write_text(json.dumps(request))
    ending, log = _run_child(folder)
    files = {name: folder / f"blob{n}.npy" for n, name in enumerate(names)}
    blobs = {name: np.load(file) for name, file in files.items() if file.exists()}
    if len(blobs) == len(names) and not ending:
        return blobs, None
    refusal = folder / "refusal"
    failure = refusal.read_text(encoding="utf-8") if refusal.exists() else f"{job.name} {ending}"
    if not (folder / "opened").exists():
        failure += "" if refusal.exists() else " as it loads the model"
    elif not graph.tensors and len(blobs) < len(names):  # LiteRT runs all its layers at once.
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
