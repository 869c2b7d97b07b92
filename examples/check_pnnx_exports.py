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

import ncnn
import numpy as np
import timm
import torch
import transformers

import jaxnn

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


def run_in_ncnn(path: Path, x: np.ndarray) -> np.ndarray:
    with ncnn.Net() as net:
        for flag in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
            setattr(net.opt, f"use_{flag}", False)
        net.load_param(str(path))
        net.load_model(str(path.with_suffix(".bin")))
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x).clone())
            return np.array(extractor.extract("out0")[1])


def agrees(name: str) -> bool:
    create, shape = MODELS[name]
    model, x = create(name).eval(), np.random.default_rng(0).standard_normal(shape, np.float32)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), torch.no_grad():
        batch = torch.from_numpy(x[None])  # pnnx drops PyTorch's batch axis.
        path = export(model, batch)
        ours = np.asarray(jaxnn.load(path)(x))
        references = {"PyTorch": model(batch)[0].numpy(), "ncnn": run_in_ncnn(path, x)}
    errors = {peer: np.abs(ours - y).max() / np.abs(y).max() for peer, y in references.items()}
    print(name, *(f"{error:.1e} from {peer}" for peer, error in errors.items()), sep="   ")
    return max(errors.values()) < TOLERANCE


if __name__ == "__main__":
    verdicts = [agrees(name) for name in sys.argv[1:] or MODELS]
    sys.exit(not all(verdicts))
