"""Writes layers.md from the declarations.

Usage: python docs/layers.py
"""

import inspect
from enum import IntEnum
from pathlib import Path

from jaxnn.ops.ncnn import LAYER_TYPES, Layer
from jaxnn.ops.ncnn.declaration import Param

PAGE = Path(__file__).with_suffix(".md")
INTRODUCTION = """\
# ncnn layer types

`python docs/layers.py` writes this page from the declarations in `jaxnn/ops/ncnn/`.

Each type has its number in `.param.bin` files, and its parameters as `id name=default`. A default
that is a name is that parameter's value. Ids that are not listed are kept, and have no effect.
"""


def describe(name: str, param: Param) -> str:
    default = param.like or ("derived" if param.default is None else param.default)
    shown = f"{default:g}" if isinstance(default, float | int) else default or "empty"
    choices = ""
    if isinstance(param.type, type(IntEnum)):
        choices = f" ({', '.join(f'{x.value} {x.name.lower()}' for x in param.type)})"
    return f"`{param.id} {name}={shown}`{choices}"


def row(layer: type[Layer]) -> str:
    params = sorted(layer.declared().items(), key=lambda item: item[1].id)
    cells = [f"**{layer.__name__}** ({layer.index})", inspect.getdoc(layer) or ""]
    return f"| {' | '.join([*cells, ', '.join(describe(*item) for item in params)])} |"


def page() -> str:
    rows = [row(LAYER_TYPES[name]) for name in sorted(LAYER_TYPES, key=str.lower)]
    return "\n".join(
        [INTRODUCTION, "| Type | What it does | Parameters |", "|---|---|---|", *rows, ""]
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
