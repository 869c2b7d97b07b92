"""The calibration table of ncnn2table: on each line, a name and its scales.

`LAYER` has the scale of the layer's input, and `LAYER_param_N` those of its Nth kernel.
"""

import codecs
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from jaxnn.core import NetWeights, Node, Role, WeightSpec
from jaxnn.errors import Error, located, quoted
from jaxnn.loaders.atomic import write_together
from jaxnn.loaders.ncnn.wiring import Origin


def _rows(node: Node) -> Iterator[tuple[bytes, WeightSpec]]:
    name = node.origin.name if isinstance(node.origin, Origin) else node.name.encode()
    scales = [spec for spec in node.op.weights() if spec.role is Role.WEIGHT_SCALE]
    yield from ((b"%s_param_%d" % (name, index), spec) for index, spec in enumerate(scales))
    yield from ((name, spec) for spec in node.op.weights() if spec.name == "input_scale")


def _parse(data: bytes) -> dict[bytes, tuple[int, np.ndarray]]:
    rows: dict[bytes, tuple[int, np.ndarray]] = {}
    for number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if not line.strip() or line.lstrip().startswith(b"#"):  # How ncnn's guide leaves one out.
            continue
        key, *tokens = line.split()
        with located(f"line {number}"), np.errstate(over="ignore"):
            try:
                scales = np.array([float(token) for token in tokens], np.float32)
            except ValueError:
                hint = (
                    "; if it has decimal commas, replace them with points" if b"," in line else ""
                )
                raise Error(f"should be a name and then numbers{hint}") from None
            if not (len(scales) and (scales >= 0).all()):
                raise Error("should be a name and then scales that are not negative")
            if key in rows and not np.array_equal(rows[key][1], scales):
                raise Error(f"gives other scales for the name of line {rows[key][0]}")
        rows[key] = number, scales
    if not rows:
        raise Error("is empty")
    return rows


def is_table(path: Path) -> bool:
    """Whether a file is one, or is empty, so that writing a table there loses nothing else."""
    with suppress(Error):
        return not (data := path.read_bytes()) or bool(_parse(data))
    return False


def read(path: Path, nodes: Iterable[Node]) -> dict[str, dict[str, np.ndarray]]:
    """The scales that the table has for some int8 layers."""
    found: dict[str, dict[str, np.ndarray]] = {}
    with located(path):
        rows, used = _parse(path.read_bytes()), set()
        for node in nodes:
            for key, spec in _rows(node):
                if key not in rows:
                    continue
                number, scales = rows[key]
                with located(f"line {number}"):
                    if len(scales) != (count := np.prod(spec.shape)):
                        raise Error(f"has {len(scales)} scales, but {node} takes {count}")
                    if spec.role is Role.ACTIVATION_SCALE and not scales[0]:
                        raise Error(f"has the scale 0 for the input of {node}")
                if spec.role is Role.ACTIVATION_SCALE:  # ncnn2table has inf for a dead blob.
                    scales[np.isinf(scales)] = 1
                found.setdefault(node.name, {})[spec.name] = scales.reshape(spec.shape)
                used.add(key)
        if unknown := [key.decode(errors="replace") for key in rows if key not in used]:
            raise Error(f"names {quoted(unknown, 3)}, which the model lacks: is it another's?")
    return found


def write(path: Path, nodes: Iterable[Node], weights: NetWeights) -> None:
    def line(key: bytes, scales: np.ndarray) -> bytes:
        return b"%s %s \n" % (key, " ".join(f"{x:.9g}" for x in scales.ravel()).encode())

    rows: dict[bytes, np.ndarray] = {}
    with located(path):
        for node in nodes:
            own = {key: np.asarray(weights[node.name][spec.name]) for key, spec in _rows(node)}
            if not own.keys().isdisjoint(rows):
                raise Error(f"cannot tell {node} from an earlier one, which has the same name")
            rows |= own
        write_together({path: [line(*row) for row in rows.items()]})
