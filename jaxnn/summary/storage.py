"""The names of the ways in which files store a weight."""

from jaxnn.graph import Node
from jaxnn.loaders.ncnn.storage import INT8, PACKED, TAGS
from jaxnn.loaders.ncnn.wiring import Origin
from jaxnn.op import WeightSpec
from jaxnn.ops.tflite import Operator

_NCNN_TAGS: dict[int | None, str] = {
    **{tag: name for name, tag in TAGS.items()},
    0x0002C056: "fp32",
    INT8: "int8",
}
"""Any other tag announces a table."""


def name_of(node: Node, spec: WeightSpec) -> str | None:
    """None where only a `.bin` could tell, and none was read."""
    if isinstance(node.op, Operator):
        index = next(index for index, name in node.op.stored.items() if name == spec.name)
        return node.op.ins[index].dtype.replace("float", "fp")
    stored = dict(node.origin.storages) if isinstance(node.origin, Origin) else {}
    how = stored.get(spec.name)
    if spec.grid and (not how or how.tag == PACKED):  # Only a .bin can say that it is floats.
        return f"int{spec.grid.bits}"
    if not spec.tagged:
        return "int8" if spec.in_bytes else "fp32"
    return _NCNN_TAGS.get(how.tag, "table") if how else None
