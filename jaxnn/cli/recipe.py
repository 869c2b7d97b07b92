"""From a photo to a net's input: the options that say how, and what they come to."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import jax
import numpy as np
import typer

from jaxnn import image
from jaxnn.errors import Error
from jaxnn.net import Net, unpack
from jaxnn.passes.layout import is_channels_first
from jaxnn.tensor import Tensor

Model = Annotated[Path, typer.Argument(help="A model file, or a folder that holds one.")]
Size = Annotated[
    str | None,
    typer.Option(help="The input size, as 224 or WIDTHxHEIGHT, where the model declares none."),
]
Mean = Annotated[
    str | None, typer.Option(help="Subtracted from pixels of 0 to 255: one number, or a,b,c.")
]
Norm = Annotated[str | None, typer.Option(help="Then multiplies them: 1/255, say, or a,b,c.")]
Bgr = Annotated[bool, typer.Option("--bgr", help="The model takes blue first.")]

OWN_SIZE = "photo"
BLAZEFACE_SHAPES = [(896, 16), (2304, 16)]


@dataclass(frozen=True)
class Recipe:
    size: tuple[int, ...] | None
    """Height and width, or None for each photo's own."""
    mean: tuple[float, ...]
    norm: tuple[float, ...]
    order: image.Order
    channels_first: bool

    @classmethod
    def of(cls, net: Net, size: str | None, mean: str | None, norm: str | None, bgr: bool) -> Self:
        """The options, then the model's metadata, and last plain RGB pixels."""
        if len(net.inputs) != 1:
            raise Error(f"a photo is one input, but the model takes {len(net.inputs)}")
        graph, (name,), (shape,) = unpack(net)[0], net.inputs, net.input_shapes
        tensor = graph.tensors.get(name)
        known = (_usual(net, tensor) if tensor else {}) | net.metadata
        if size is None and (not shape or len(shape) != (4 if tensor else 3)):
            raise Error("the model declares no image size: give one, as in --size 224")
        first = not tensor or is_channels_first(graph, name)
        if size is not None or not shape:
            chosen = parse_size(str(size))
        elif len(free := graph.free_axes(name)) == 1:
            raise Error("the model leaves its height or its width free: give --size WIDTHxHEIGHT")
        else:
            chosen = None if free else shape[-2:] if first else shape[1:3]
        if tensor:
            gray = (tensor.shape[1:2] if first else tensor.shape[-1:]) == (1,)
        else:
            gray = _takes_gray(net, chosen or (256, 256))
        order: image.Order = "bgr" if bgr else known.get("order", "rgb")
        recipe = cls(
            chosen,
            _numbers("--mean", mean) if mean else known.get("mean", (0.0,)),
            _numbers("--norm", norm) if norm else known.get("norm", (1.0,)),
            "gray" if gray else order,
            channels_first=first,
        )
        recipe.normalize(np.zeros((1, 1, 3), np.uint8))  # Refuses a wrong number of channels.
        return recipe

    def normalize(self, photo: image.Pixels) -> image.Pixels:
        """For TFLite, a sample without the leading 1."""
        layout: Any = {"order": self.order, "channels_first": self.channels_first}
        return image.normalize(photo, self.mean, self.norm, **layout)

    def __str__(self) -> str:
        size = "x".join(map(str, self.size[::-1])) if self.size else "each photo's size"
        mean, norm = (",".join(f"{x:g}" for x in values) for values in (self.mean, self.norm))
        return f"{size}, {self.order.upper()}, (pixel - {mean}) * {norm}"


def _usual(net: Net, tensor: Tensor) -> dict[str, Any]:
    """For a TFLite model without metadata."""
    if tensor.quantized and tensor.bits == 8:  # Its 256 integers are the 256 shades.
        return {"mean": (-float(tensor.limits()[0]),), "norm": (float(tensor.scale),)}
    if (
        len(net.outputs) == 2
        and unpack(net)[0].tensors[net.outputs[0]].shape[1:] in BLAZEFACE_SHAPES
    ):
        return {"mean": (127.5,), "norm": (1 / 127.5,)}
    return {}


def parse_size(text: str) -> tuple[int, ...] | None:
    if text == OWN_SIZE:
        return None
    if not (match := re.fullmatch(r"([1-9]\d{0,3})(?:[x,]([1-9]\d{0,3}))?", text.lower())):
        raise Error(f"--size must be like 224 or 320x240, or {OWN_SIZE!r}, not {text!r}")
    return int(match[2] or match[1]), int(match[1])


def _numbers(option: str, text: str) -> tuple[float, ...]:
    with suppress(ValueError, ZeroDivisionError):
        parts = (item.partition("/") for item in text.split(","))
        values = tuple(float(top) / float(bottom or 1) for top, _, bottom in parts)
        if len(values) in (1, 3) and np.isfinite(values).all():
            return values
    raise Error(f"{option} must be one number or three, like 0.5 or 1/255 or 1,2,3, not {text!r}")


def _takes_gray(net: Net, size: tuple[int, ...]) -> bool:
    """Few files declare their channels, so this tries which the first layers accept."""
    for channels in (3, 1):
        with suppress(Error):
            jax.eval_shape(net, jax.ShapeDtypeStruct((channels, *size), np.float32))
            return channels == 1
    return False
