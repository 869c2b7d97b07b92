"""The CPU time and the added peak memory of loading and saving, in fresh processes. Linux only."""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import jax
import numpy as np
from harness import corpus, machine, megabytes, with_random_weights

import jaxnn
from jaxnn.files import files_of
from jaxnn.net import unpack

DEPTHS = 1000, 10_000
ROOT, RELEASE = Path(__file__).resolve().parent.parent, "90edd8c"


def measure(path: Path) -> None:
    jax.device_put(np.zeros(1))  # Starts JAX's backend, which is no part of loading.
    before, start = megabytes("VmRSS"), time.process_time()
    net = jax.block_until_ready(jaxnn.load(path))
    loaded, to_load = time.process_time(), megabytes("VmHWM") - before
    jaxnn.save(net, path)
    saved, to_save = time.process_time(), megabytes("VmHWM") - before
    print(
        f"{path.name:18} load {loaded - start:5.2f} s, {to_load:4.0f} MB; "
        f"save {saved - loaded:5.2f} s, {to_save:4.0f} MB for both"
    )


def refusal(path: Path) -> None:
    """How long it takes to find that the last bytes of the weights are missing."""
    weights = files_of(path)[-1]
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-64])
    start = time.process_time()
    try:
        jaxnn.load(path)
    except jaxnn.Error:
        print(f"{'':18} cut short, it is refused in {time.process_time() - start:.2f} s")
    weights.write_bytes(whole)  # A .param and a .param.bin of one name share it.


def _loaded(path: Path, package: Path) -> tuple[float, bytes]:
    """The seconds and a digest of the weights, in a fresh process that has loaded a small model."""
    program = """if True:
        import hashlib, sys, time, jax, jaxnn
        jaxnn.load(sys.argv[1])
        start = time.process_time()
        net = jax.block_until_ready(jaxnn.load(sys.argv[2]))
        seconds, arrays = time.process_time() - start, jax.tree.leaves(net.weights)
        print(seconds, hashlib.sha256(b"".join(x.tobytes() for x in arrays)).hexdigest())
    """
    small = corpus() / "tflite" / "micro_speech_int8.tflite"
    command = [sys.executable, "-c", program, str(small), str(path)]
    seconds, digest = subprocess.check_output(command, cwd=package).split()
    return float(seconds), digest


def tflite_loading() -> float:
    """The CPU time of loading 10,000 TFLite layers, as a share of that at the last release."""
    with tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.check_output(["git", "archive", RELEASE, "jaxnn"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", scratch], input=archive, check=True)
        path = deep_tflite(Path(scratch, "deep.tflite"), DEPTHS[-1])
        (ours, digest), (old, expected) = (_loaded(path, each) for each in (ROOT, Path(scratch)))
    assert digest == expected
    print(f"loading {DEPTHS[-1]:,} TFLite layers: {ours:.2f} s, and {old:.2f} s at {RELEASE}")
    return ours / old


def deep_ncnn(path: Path, depth: int) -> Path:
    """A chain of small convolutions."""
    rows = ["7767517", f"{depth} {depth}", "Input in 0 1 0 0=4 1=4 2=8"]
    rows += [f"Convolution c{i} 1 1 {i - 1} {i} 0=8 1=1 5=1 6=64" for i in range(1, depth)]
    path.write_text("\n".join(rows))
    jaxnn.save(jaxnn.load(path, seed=0), path)
    return path


def deep_tflite(path: Path, depth: int) -> Path:
    """A chain of copies of a real model's first convolution that keeps its input's shape."""
    net = jaxnn.load(corpus() / "tflite" / "blazeface_short_f16.tflite")
    graph, weights = unpack(net)
    node = next(
        node
        for node in graph.nodes
        if node.op.kind == "CONV_2D"
        and graph.tensors[node.inputs[0]].shape == graph.tensors[node.outputs[0]].shape
    )
    graph = net.cut(node.outputs, node.inputs).graph
    names = [*node.inputs, *map(str, range(depth))]
    nodes = [replace(node, name=y, inputs=(x,), outputs=(y,)) for x, y in pairwise(names)]
    chain = replace(graph, nodes=tuple(nodes), outputs=(names[-1],))
    jaxnn.save(jaxnn.Net(chain, dict.fromkeys(names, weights[node.name])), path, storage="fp32")
    return path


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(Path(sys.argv[1]))
        refusal(Path(sys.argv[1]))
    else:
        print(machine(), flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            models = [with_random_weights("resnet50", scratch)]
            makers = {"param": deep_ncnn, "param.bin": deep_ncnn, "tflite": deep_tflite}
            for suffix, make in makers.items():
                models += [make(Path(scratch, f"{depth}.{suffix}"), depth) for depth in DEPTHS]
            for model in models:
                subprocess.run([sys.executable, __file__, model], check=True)
