"""Labels and preprocessing, from the files that people keep beside a model."""

from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

import yaml

from jaxnn.errors import Error, Limit, printable, warn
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
                warn(f"{path}: is ignored: {printable(error)}")
    return graph


def _label_list(graph: Graph, path: Path) -> Graph:
    return replace(
        graph, metadata=tuple((dict(graph.metadata) | {"labels": read_labels(path)}).items())
    )


def _ultralytics(graph: Graph, path: Path) -> Graph:
    Limit.YAML_BYTES.check(path.stat().st_size)
    # This loader gives only strings, and merges no aliases, which can take exponential time.
    match document := yaml.load(path.read_bytes(), yaml.BaseLoader):
        case {"names": dict(names), "imgsz": [rows, columns]}:
            labels = [names.get(str(index)) for index in range(len(names))]
        case {"names": list(labels), "imgsz": [rows, columns]}:
            pass
        case _:
            raise ValueError("it lacks the `names` and `imgsz` of an Ultralytics export")
    sizes, task = [document.get("channels", "3"), rows, columns], document.get("task", "detect")
    if not all(isinstance(item, str) for item in [*labels, *sizes, task]):
        raise ValueError("its `names` are not a list of labels, or its sizes are not numbers")
    channels, height, width = map(int, sizes)
    if channels not in range(1, 1025) or min(height, width) < 1:
        raise ValueError("its input size is impossible")
    Limit.CELLS.check(channels * height * width)
    metadata: dict[str, Hashable] = {
        "labels": tuple(labels),
        "task": task,
        "input_size": (height, width),
        "order": "rgb",
        "mean": (0.0,) * channels,
        "norm": (1 / 255,) * channels,
    }
    shapes = graph.input_shapes
    if shapes == (None,):
        shapes = ((channels, height, width),)
    return replace(graph, input_shapes=shapes, metadata=tuple(metadata.items()))
