import numpy as np
import pytest
from PIL import Image

import jaxnn
from jaxnn.cli.demo import FILES
from jaxnn.inspection import timing
from jaxnn.shrinking import workshop
from jaxnn.tasks.runtime import summary_for


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """A dataset with all three splits, of 160, 60 and 50 photos."""
    folder = tmp_path_factory.mktemp("digits")
    with np.load(FILES / "held_out.npz") as held_out:
        splits = ["train"] * 160 + ["val"] * 60 + ["test"] * 50
        for n, (split, x, y) in enumerate(zip(splits, held_out["pixels"], held_out["labels"])):
            (folder / split / str(y)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(x[0] * (255 / 16))).save(folder / split / f"{y}/{n}.png")
    return folder


@pytest.fixture
def reader():
    return jaxnn.tasks.describe(jaxnn.load(FILES / "digits.param"), norm=1 / 255)


@pytest.fixture(autouse=True)
def _a_millisecond_for_each_megaflop(monkeypatch, request, _quick_compiles):
    """No test depends on the machine's speed."""
    if "real_times" not in request.fixturenames:
        monkeypatch.setattr(workshop, "milliseconds", lambda x, *_: summary_for(*x).flops / 1e6)


@pytest.fixture
def real_times(monkeypatch):
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)
