"""What the examples in the docstrings take for granted. `docs/index.md` lists it."""

import shutil

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import jaxnn
from jaxnn.cli.demo import FILES

DECODER = """7767517
2 7
Input inputs 0 4 x mask keys values
MultiHeadAttention attention 4 3 x mask keys values y all_keys all_values 0=8 1=2 2=64 5=1 7=1
"""


@pytest.fixture(scope="session")
def _example_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    for suffix in (".param", ".bin"):
        shutil.copy(FILES / f"digits{suffix}", folder / f"model{suffix}")
    (folder / "decoder.param").write_text(DECODER, encoding="utf-8")
    with np.load(FILES / "held_out.npz") as digits:
        pixels, labels = digits["pixels"] / np.float32(16), digits["labels"]
    for label in range(10):
        (folder / "digits" / str(label)).mkdir(parents=True)
        for index, x in enumerate(pixels[labels == label][:2]):
            Image.fromarray(np.uint8(x[0] * 255)).save(folder / f"digits/{label}/{index}.png")
    return folder, pixels[:8]


@pytest.fixture(autouse=True)
def _example_names(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        folder, xs = request.getfixturevalue("_example_files")
        request.getfixturevalue("monkeypatch").chdir(folder)
        doctest_namespace.update(
            jax=jax, jnp=jax.numpy, np=np, nnx=nnx, jaxnn=jaxnn, x=xs[0], xs=xs
        )
        doctest_namespace["net"] = jaxnn.load("model.param")
        doctest_namespace["decoder"] = jaxnn.load("decoder.param", seed=0)
