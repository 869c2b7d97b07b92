"""Runs files in whichever ncnn this Python has. `tests/runtimes.py` starts it, and sends jobs."""

import mmap
import os
import pickle
import sys

import ncnn
import numpy as np

loaded = mmap.mmap(-1, 1)


def run(net, path, feeds, names, options):
    """The named blobs, or the step that failed."""
    for name, value in options.items():
        setattr(net.opt, name, value)
    load = net.load_param_bin if path.endswith(".param.bin") else net.load_param
    if load(path) or net.load_model(path.split(".param")[0] + ".bin"):
        return "not loaded"
    loaded[0] = True
    extractor, results = net.create_extractor(), []
    for name, (data, dtype, shape) in feeds.items():
        x = np.frombuffer(bytearray(data), dtype).reshape(shape)  # A Mat only borrows it.
        extractor.input(name, ncnn.Mat(x).clone())
    for name in names:
        status, mat = extractor.extract(name)
        if status:
            return "failed"
        results.append([] if mat.empty() else np.array(mat).tolist())
    return results


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        job = pickle.load(sys.stdin.buffer)
        loaded[0] = False
        if not (child := os.fork()):  # A crash ends only that job.
            pickle.dump(run(net := ncnn.Net(), *job), sys.stdout.buffer)
            sys.stdout.flush()
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            # Older releases name the layer that they lack, and then crash.
            pickle.dump("crashed" if loaded[0] else "not loaded", sys.stdout.buffer)
            sys.stdout.flush()
