"""Resource variables as data flow: a blob for each value that one has in the course of a call.

An operator that reads or assigns a variable gets those blobs as further inputs and outputs, which
the writer leaves out again.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxnn.core import Names, Node, Tensor, Variable
from jaxnn.errors import Error
from jaxnn.ops.tflite.control_flow import Calling
from jaxnn.ops.tflite.custom import Opaque
from jaxnn.ops.tflite.variables import Unassigned


class Variables:
    """Follows them through one subgraph.

    Args:
        types: Those of the file's variables, as far as they have been seen.
        emit: Adds a node to the subgraph.
    """

    def __init__(
        self,
        types: dict[str, Tensor],
        names: Names,
        emit: Callable[[Node], None],
    ) -> None:
        self._types, self._names, self._emit = types, names, emit
        self.handles: dict[str, str] = {}
        """For each blob that is a handle, the name of its variable."""
        self._first: dict[str, str] = {}
        self._last: dict[str, str] = {}

    @property
    def state(self) -> tuple[Variable, ...]:
        return tuple(Variable(name, blob, self._last[name]) for name, blob in self._first.items())

    def threaded(self, node: Node) -> Node:
        op: Any = node.op
        if isinstance(op, Opaque) and not op.subgraphs:
            return node
        match op.kind:
            case "VAR_HANDLE":
                parts = (
                    text.decode(errors="backslashreplace")
                    for text in (op.container, op.shared_name)
                    if text
                )
                self.handles[node.outputs[0]] = "/".join(parts) or "variable"
            case "READ_VARIABLE":
                return self._with(node, [self._named(node, op.out)], [])
            case "ASSIGN_VARIABLE":
                return self._with(node, [], [self._named(node, op.operands[1])])
            case "WHILE" if not isinstance(op, Opaque):
                pairs = zip(op.blobs(node.inputs), node.outputs)
                self.handles |= {
                    new: self.handles[old] for old, new in pairs if old in self.handles
                }
        if not isinstance(op, Calling):
            return node
        touched = list(dict.fromkeys(v.name for _, graph in op.subgraphs for v in graph.state))
        node = self._with(node, touched, touched)
        if op.kind == "CALL_ONCE":  # A step starts from what it has assigned.
            self._first |= {name: self._last[name] for name in touched}
        return node

    def _named(self, node: Node, value: Tensor) -> str:
        if not node.inputs or (name := self.handles.get(node.inputs[0])) is None:
            raise Error(f"{node} names no variable")
        self._types.setdefault(
            name, Tensor(value.shape, axis=value.axis, variable=name).with_encoding_of(value)
        )
        return name

    def _with(self, node: Node, read: list[str], assigned: list[str]) -> Node:
        for name in (*read, *assigned):
            if name not in self._last:
                blob = self._first[name] = self._last[name] = self._names.fresh(name)
                self._emit(
                    Node(blob, Unassigned(operands=(), results=(self._types[name],)), (), (blob,))
                )
        inputs = (*node.inputs, *(self._last[name] for name in read))
        self._last |= {name: self._names.fresh(name) for name in assigned}
        outputs = (*node.outputs, *(self._last[name] for name in assigned))
        op: Any = node.op
        op = replace(
            op,
            operands=(*op.operands, *(self._types[name] for name in read)),
            results=(*op.results, *(self._types[name] for name in assigned)),
            num_outputs=len(outputs),
        )
        return replace(node, op=op, inputs=inputs, outputs=outputs)
