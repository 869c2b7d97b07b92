"""Converts three public models with pnnx, and compares jaxnn with both PyTorch and ncnn.

It downloads the models from Hugging Face, and needs
`pip install torch torchvision timm transformers pnnx ncnn`.

Usage: python examples/check_pnnx_exports.py
"""

import contextlib
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
import transformers

import jaxnn
from jaxnn.formats.ncnn.runtime import Ncnn

TOLERANCE = 1e-4


class HiddenStates(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).last_hidden_state


MODELS: dict[str, tuple[Callable[[str], torch.nn.Module], tuple[int, ...]]] = {
    "timm/resnet18.a1_in1k": (
        lambda name: timm.create_model(f"hf_hub:{name}", pretrained=True),
        (3, 224, 224),
    ),
    "facebook/dinov2-small": (
        lambda name: HiddenStates(transformers.AutoModel.from_pretrained(name)),
        (3, 518, 518),
    ),
    "openai/whisper-tiny": (
        lambda name: HiddenStates(transformers.AutoModel.from_pretrained(name).encoder),
        (80, 3000),
    ),
}


def export(model: torch.nn.Module, x: torch.Tensor) -> Path:
    """Converts into the working directory."""
    torch.jit.trace(model, x).save("model.pt")
    pnnx = Path(sys.executable).with_name("pnnx")
    shape = ",".join(map(str, x.shape))
    subprocess.run(
        [pnnx, "model.pt", f"inputshape=[{shape}]", "fp16=0"], check=True, capture_output=True
    )
    return Path("model.ncnn.param")


def agrees(name: str) -> bool:
    create, shape = MODELS[name]
    model, x = create(name).eval(), np.random.default_rng(0).standard_normal(shape, np.float32)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), torch.no_grad():
        batch = torch.from_numpy(x[None])  # pnnx drops PyTorch's batch axis.
        path = export(model, batch)
        ours = np.asarray(jaxnn.load(path)(x))
        (theirs,) = Ncnn(path, path.with_suffix(".bin"))({"in0": x}, ["out0"])
        references = {"PyTorch": model(batch)[0].numpy(), "ncnn": theirs}
    errors = {peer: np.abs(ours - y).max() / np.abs(y).max() for peer, y in references.items()}
    print(name, *(f"{error:.1e} from {peer}" for peer, error in errors.items()), sep="   ")
    return max(errors.values()) < TOLERANCE


if __name__ == "__main__":
    verdicts = [agrees(name) for name in sys.argv[1:] or MODELS]
    sys.exit(not all(verdicts))
