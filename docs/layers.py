"""Writes layers.md and operators.md from the declarations.

Usage: python docs/layers.py
"""

import inspect
from enum import IntEnum
from pathlib import Path

from jaxnn.ops.ncnn import LAYER_TYPES, Layer
from jaxnn.ops.ncnn.declaration import Param
from jaxnn.ops.tflite import OPERATORS, Operator
from jaxnn.ops.tflite.custom import LEFT_OUT

OPERATORS_INTRODUCTION = """\
# TFLite operators

`python docs/layers.py` writes this page from the declarations in `jaxnn/ops/tflite/`.

An operator without an integer kernel computes on the real values, and rounds a quantised result.
DENSIFY, and DEQUANTIZE of stored weights, are done at loading. The last table lists the builtin
operators that do not run.

| Operator | Options | Integer kernel |
|---|---|---|"""
LEFT_OUT_INTRODUCTION = """\
## Those that do not run

A file with one of these [still loads](tflite.md#unknown-operators). Nor does any operator run on
strings, or with a size that comes from an input's values, such as the limit of a RANGE.

| Reason | Operators |
|---|---|"""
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


def operator_row(name: str) -> str:
    operator = OPERATORS[name]
    options = ", ".join(f"`{option}`" for option in operator.options())
    exact = operator.integers is not Operator.integers
    return f"| {name} | {options} | {'yes' * exact} |"


def pages() -> dict[Path, str]:
    rows = [row(LAYER_TYPES[name]) for name in sorted(LAYER_TYPES, key=str.lower)]
    layers = [INTRODUCTION, "| Type | What it does | Parameters |", "|---|---|---|", *rows, ""]
    operators = [OPERATORS_INTRODUCTION, *map(operator_row, sorted(OPERATORS, key=str.lower)), ""]
    operators += [
        LEFT_OUT_INTRODUCTION,
        *(
            f"| {why[0].upper() + why[1:]} | {', '.join(names.split())} |"
            for why, names in LEFT_OUT.items()
        ),
        "",
    ]
    folder = Path(__file__).parent
    return {folder / "layers.md": "\n".join(layers), folder / "operators.md": "\n".join(operators)}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
