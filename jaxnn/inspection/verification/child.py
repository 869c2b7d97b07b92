"""The script that runs a runtime apart from jaxnn, on the job in the folder that it is given.

It writes each blob as soon as it has it, so that after a crash the next one shows the place.
"""

import json
import pkgutil
import sys
from pathlib import Path
from types import ModuleType

import numpy as np


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    # Empty stand-ins for the runtime's packages, whose `__init__` takes seconds to import JAX.
    for name, paths in job["packages"].items():
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = paths
    from jaxnn.errors import Error

    opened = pkgutil.resolve_name(job["runtime"])
    stacked = {key: np.load(folder / f"feed{n}.npy") for n, key in enumerate(job["feeds"])}
    *frames, feeds = ({key: x[n, ...] for key, x in stacked.items()} for n in range(job["frames"]))
    try:
        files = (name and Path(name) for name in job["files"])
        runtime = opened(*files, threads=1, **job["options"])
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
