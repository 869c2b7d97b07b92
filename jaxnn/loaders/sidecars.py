"""Labels and preprocessing, from the files that people keep beside a model."""

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

import yaml

from jaxnn.errors import Error, warn
from jaxnn.graph import Graph
from jaxnn.loaders.labels import labels_path, read_labels


def with_metadata(graph: Graph, model: Path) -> Graph:
    """Adds what the first file that is found says."""
    readers = {
        labels_path(model).name: _label_list,
        "metadata.yaml": _ultralytics,
        "labels.txt": _label_list,
        "synset_words.txt": _label_list,
    }
    # What a file says itself goes before any list but the one that bears its name.
    for name, read in list(readers.items())[: 1 if graph.metadata else None]:
        if (path := model.with_name(name)).is_file():
            try:
                return read(graph, path)
            except (Error, OSError, ValueError, RecursionError, yaml.YAMLError) as error:
                warn(f"{path}: is ignored: {error}")
    return graph


def _label_list(graph: Graph, path: Path) -> Graph:
    return replace(
        graph, metadata=tuple((dict(graph.metadata) | {"labels": read_labels(path)}).items())
    )


def _ultralytics(graph: Graph, path: Path) -> Graph:
    match document := yaml.safe_load(path.read_bytes()):
        case {"names": dict(names), "imgsz": [int(height), int(width)]}:
            labels = [names.get(index) for index in range(len(names))]
        case {"names": list(labels), "imgsz": [int(height), int(width)]}:
            pass
        case _:
            raise ValueError("it lacks the `names` and `imgsz` of an Ultralytics export")
    channels, task = document.get("channels", 3), document.get("task", "detect")
    if not all(isinstance(label, str | int | float) for label in [*labels, task]):
        raise ValueError("its `names` are not a list of labels")
    if channels not in range(1, 1025) or min(height, width) < 1:
        raise ValueError("its input size is impossible")
    metadata: dict[str, Hashable] = {
        "labels": tuple(map(str, labels)),
        "task": str(task),
        "input_size": (height, width),
        "order": "rgb",
        "mean": (0.0,) * int(channels),
        "norm": (1 / 255,) * int(channels),
    }
    shapes = graph.input_shapes
    if shapes == (None,):
        shapes = ((int(channels), height, width),)
    return replace(graph, input_shapes=shapes, metadata=tuple(metadata.items()))
