"""Converts a Llama-style model from Hugging Face with pnnx, and gives its attention caches.

Usage: python examples/export_language_model.py FOLDER [MODEL]
It needs torch, transformers and pnnx, and writes `decoder.param`, `decoder.bin` and
`tokenizer.json`. The net takes tokens `(n,)`, their positions `(n,)` and a mask, and gives logits.
"""

import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pnnx
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, POSITIONS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048


class Decoder(torch.nn.Module):
    """The model's own layers, without the code around them that pnnx cannot trace."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.head, self.config = model.model, model.lm_head, model.config
        # Of a weight that two layers share, pnnx writes a third copy, as an output.
        self.head.weight = torch.nn.Parameter(self.head.weight.clone())
        tables = self.model.rotary_emb(torch.zeros(1), torch.arange(POSITIONS)[None])
        self.cos, self.sin = (torch.nn.Embedding.from_pretrained(x[0]) for x in tables)

    def forward(self, tokens: Any, positions: Any, mask: Any) -> Any:
        x, size = self.model.embed_tokens(tokens), self.config.head_dim
        cos, sin = self.cos(positions)[:, None], self.sin(positions)[:, None]

        def heads(layer: Any, x: Any) -> Any:
            return layer(x).reshape(1, -1, layer.out_features // size, size).transpose(1, 2)

        def rotated(x: Any) -> Any:
            first, second = x[..., : size // 2], x[..., size // 2 :]
            return x * cos + torch.cat([-second, first], -1) * sin

        for block in self.model.layers:
            own, h = block.self_attn, block.input_layernorm(x)
            q, k, v = (
                rotated(heads(own.q_proj, h)),
                rotated(heads(own.k_proj, h)),
                heads(own.v_proj, h),
            )
            y = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            x = x + own.o_proj(y.transpose(1, 2).reshape(1, -1, own.o_proj.in_features))
            x = x + block.mlp(block.post_attention_layernorm(x))
        return self.head(self.model.norm(x))


def with_caches(param: str) -> str:
    """pnnx writes none. Each SDPA gets two more inputs and outputs, and the flag 7=1."""
    magic, counts, *lines = param.splitlines()
    caches: list[str] = []
    for index, line in enumerate(lines):
        kind, name, inputs, _, *rest = line.split()
        if kind == "SDPA":
            own, count = [f"cache_{part}{len(caches) // 2}" for part in "kv"], int(inputs)
            blobs = *rest[:count], *own, rest[count], *(f"out_{blob}" for blob in own)
            lines[index] = " ".join(
                [kind, name, f"{count + 2} 3", *blobs, *rest[count + 1 :], "7=1"]
            )
            caches += own
    layers, blob_count = map(int, counts.split())
    header = magic, f"{layers + 1} {blob_count + 2 * len(caches)}"
    return "\n".join([*header, f"Input caches 0 {len(caches)} {' '.join(caches)}", *lines, ""])


def example(count: int) -> tuple[Any, ...]:
    tokens = torch.arange(count, dtype=torch.int32)[None]
    return tokens, tokens.clone(), torch.zeros(1, count, count)


def export(folder: Path, name: str = MODEL) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    AutoTokenizer.from_pretrained(name).backend_tokenizer.save(str(folder / "tokenizer.json"))
    decoder = Decoder(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)).eval()
    with TemporaryDirectory() as scratch:
        with chdir(scratch):  # Two lengths tell pnnx that the length is free.
            pnnx.export(decoder, "decoder.pt", example(5), example(7), fp16=False)
        param = Path(scratch, "decoder.ncnn.param").read_text(encoding="utf-8")
        (folder / "decoder.param").write_text(with_caches(param), encoding="utf-8")
        shutil.move(Path(scratch, "decoder.ncnn.bin"), folder / "decoder.bin")


if __name__ == "__main__":
    export(Path(sys.argv[1]), *sys.argv[2:])
