"""The script that runs a runtime apart from jaxnn, on the job in the folder that it is given.

It writes each blob as soon as it has it, so that after a crash the next one shows the place.
"""

import json
import sys
from pathlib import Path
from types import ModuleType

import numpy as np


def main(folder: Path) -> None:
    # An empty stand-in for the package, whose own `__init__` takes seconds to import JAX.
    package = sys.modules["jaxnn"] = ModuleType("jaxnn")
    package.__path__ = [str(Path(__file__).parents[2])]
    from jaxnn.errors import Error
    from jaxnn.inspection import runtimes

    job = json.loads((folder / "job.json").read_text())
    stacked = {key: np.load(folder / f"feed{n}.npy") for n, key in enumerate(job["feeds"])}
    *frames, feeds = ({key: x[n, ...] for key, x in stacked.items()} for n in range(job["frames"]))
    try:
        files = (name and Path(name) for name in job["files"])
        runtime = getattr(runtimes, job["runtime"])(*files, threads=1, **job["options"])
        (folder / "opened").touch()
        for n, ys in enumerate(zip(*[runtime(frame, job["outputs"]) for frame in frames])):
            np.save(folder / f"earlier{n}.npy", np.stack(ys), allow_pickle=False)
        for n, blob in enumerate(runtime.blobs(feeds, job["blobs"])):
            np.save(partial := folder / "partial.npy", blob, allow_pickle=False)
            partial.rename(folder / f"blob{n}.npy")
    except Error as error:
        (folder / "refusal").write_text(str(error), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
