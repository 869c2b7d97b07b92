"""What Ultralytics' exporter says of a model, in a file beside it or in the zip after it."""

import ast
import json
from collections.abc import Hashable, Sequence
from typing import Any

import yaml

from jaxnn.errors import Error, Limit

BESIDE = "metadata.yaml"
APPENDED = "metadata.json", "temp_meta.txt"
"""The older of the two holds a Python dict."""


def _document(name: str, data: bytes) -> Any:
    Limit.YAML_BYTES.check(len(data))
    try:
        if name == BESIDE:
            # This loader gives only strings. Merging aliases could take exponential time.
            return yaml.load(data, yaml.BaseLoader)
        return json.loads(data) if name.endswith(".json") else ast.literal_eval(data.decode())
    except (
        ValueError,
        TypeError,
        SyntaxError,
        RecursionError,
        MemoryError,
        yaml.YAMLError,
    ) as error:
        raise Error(f"it cannot be parsed ({error})") from None


def read(name: str, data: bytes) -> dict[str, Hashable]:
    """The labels, the task and the preprocessing, as `Net.metadata` has them."""
    match document := _document(name, data):
        case {"names": dict(names), "imgsz": [rows, columns]}:
            labels = [names.get(index, names.get(str(index))) for index in range(len(names))]
        case {"names": list(labels), "imgsz": [rows, columns]}:
            pass
        case _:
            raise Error("it lacks the `names` and `imgsz` of an Ultralytics export")
    sizes, task = [document.get("channels", 3), rows, columns], document.get("task", "")
    are_numbers = all(isinstance(n, int | str) and str(n)[:10].isdecimal() for n in sizes)
    if not are_numbers or not all(isinstance(item, str) for item in [*labels, task]):
        raise Error("its `names` are not a list of labels, or its sizes are not numbers")
    channels, height, width = (int(str(n)[:10]) for n in sizes)
    if channels not in range(1, 1025) or min(height, width) < 1:
        raise Error("its input size is impossible")
    Limit.CELLS.check(channels * height * width)
    return {
        "labels": tuple(labels),
        **({"task": task} if task else {}),
        "input_size": (height, width),
        "order": "rgb",
        "mean": (0.0,) * channels,
        "norm": (1 / 255,) * channels,
    }


def with_labels(name: str, data: bytes, labels: Sequence[object]) -> bytes:
    """An appended file that `read` takes, with other names of classes."""
    document = _document(name, data) | {"names": dict(enumerate(map(str, labels)))}
    return (json.dumps(document) if name.endswith(".json") else ascii(document)).encode()
