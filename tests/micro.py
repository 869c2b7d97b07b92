"""TFLite Micro as the reference. It crashes in too small an arena, so each run has a process."""

import json
import multiprocessing
import subprocess
import sys
from pathlib import Path


def runs(*trials):
    """For each path and size of an arena, whether the model is allocated and runs in that."""
    command = [sys.executable, "-I", __file__, json.dumps(trials, default=str)]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    return [line == "0" for line in lines]


def _run(data, arena):
    interpreter = runtime.Interpreter.from_bytes(data, arena_size=arena)
    for index in range(runtime.schema_fb.Model.GetRootAs(data).Subgraphs(0).InputsLength()):
        details = interpreter.get_input_details(index)
        interpreter.set_input(np.ones(details["shape"], details["dtype"]), index)
    interpreter.invoke()


if __name__ == "__main__":
    import numpy as np
    from tflite_micro.python.tflite_micro import runtime

    for path, arena in json.loads(sys.argv[1]):
        child = multiprocessing.get_context("fork").Process(
            target=_run, args=(Path(path).read_bytes(), arena)
        )
        child.start()
        child.join()
        print(child.exitcode, flush=True)
