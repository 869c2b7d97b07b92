"""Where the channels are in the images that a TFLite graph takes and gives.

Its convolutions have them last. Exporters from PyTorch keep them first at the graph's ends, and
transpose there.
"""

from jaxnn.core import Graph, Node
from jaxnn.ops.tflite.convolution import Strided
from jaxnn.ops.tflite.resampling import Resize
from jaxnn.ops.tflite.shaping import PAD, TRANSPOSE

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_PHOTO_CHANNELS = 1, 3


def is_channels_first(graph: Graph, name: str) -> bool:
    """For an input or an output. The nearest operator that knows decides, and else the shape."""
    tensor = graph.tensors.get(name)
    if not tensor or len(tensor.shape) != 4:
        return False
    if (found := _from_operators(graph, name)) is not None:
        return found
    if name not in graph.inputs:
        return any(is_channels_first(graph, each) for each in graph.inputs)
    sizes = [-1 if axis in graph.free_axes(name) else n for axis, n in enumerate(tensor.shape)]
    return sizes[1] in _PHOTO_CHANNELS and sizes[3] not in _PHOTO_CHANNELS and 1 not in sizes[2:]


def _from_operators(graph: Graph, name: str) -> bool | None:
    """Looks inward from one end, through the operators that keep the shape or only pad it."""
    is_input = name in graph.inputs
    inward = _TO_LAST if is_input else _TO_FIRST
    reached, shape = {name}, graph.tensors[name].shape

    def ends(node: Node) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return (node.inputs, node.outputs) if is_input else (node.outputs, node.inputs)

    for node in graph.nodes if is_input else reversed(graph.nodes):
        near, far = ends(node)
        if reached.isdisjoint(near):
            continue
        if isinstance(node.op, Strided | Resize):
            return False
        if not isinstance(node.op, TRANSPOSE):
            pads = isinstance(node.op, PAD)
            reached.update(blob for blob in far if pads or graph.tensors[blob].shape == shape)
        elif (order := node.op.operand(1)) and order.data and order.values.tolist() == inward:
            return True
    return None
