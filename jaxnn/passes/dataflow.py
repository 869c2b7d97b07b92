"""Where the values of a graph come from, which several passes go by."""

from collections.abc import Sequence

from jaxnn.core import Graph, Layout, Node, forms


def value_inputs(graph: Graph, node: Node) -> Sequence[str]:
    """The inputs whose values matter, and not only their shapes."""
    return node.inputs[: graph.form(node).reads]


def features(graph: Graph, node: Node) -> int:
    """The number of outputs of a layer that makes each from all inputs, as a head does, or 0."""
    form = graph.form(node)
    return form.kernel[-1] if isinstance(form, forms.Linear) and form.groups < 2 else 0


def is_channels_last_linear(graph: Graph, node: Node) -> bool:
    """Whether it is a convolution or a dense layer that computes with its channels last."""
    form = graph.form(node)
    is_transposed_for_it = node.op.needs not in (None, Layout.FILE)
    return isinstance(form, forms.Linear) and (form.axis == -1 or is_transposed_for_it)


def heads(graph: Graph) -> list[str]:
    """The last layers with a kernel on the way to each output."""
    pending, found = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not pending.isdisjoint(node.outputs):
            if features(graph, node) and not node.constant:
                found.append(node.name)
            else:
                pending.update(value_inputs(graph, node))
    return found[::-1]
