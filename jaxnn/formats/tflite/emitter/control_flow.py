"""WHILE and IF."""

from abc import ABC
from dataclasses import replace
from typing import Any

from jaxnn.convert.tracing.control_flow import Subgraph
from jaxnn.convert.tracing.expressions import Expr
from jaxnn.core import Model, Node, Tensor, map_nodes
from jaxnn.formats.tflite.emitter.operators import Operators
from jaxnn.ops.tflite.control_flow import Literal


class ControlFlow(Operators, ABC):
    control_flow = "while", "cond"

    def _calling(self, kind: str, **models: Model) -> None:
        y = self.current
        inner = {
            f"{stem}/{layer}/{name}": array
            for stem, (_, weights) in models.items()
            for layer, own in weights.items()
            for name, array in own.items()
        }
        graphs = tuple((f"{stem}_subgraph_index", graph) for stem, (graph, _) in models.items())
        operands = [self.get(x, range(x.ndim)) for x in y.args]
        passed = ((x.shape, x.dtype) for x in y.args[len(y["results"]) :] if kind == "WHILE")
        results = [Tensor(shape, dtype.name) for shape, dtype in (*y["results"], *passed)]
        self.results[y] = self.several(kind, operands, results, inner, subgraphs=graphs)

    def subgraph(self, each: Subgraph) -> Model:
        """LiteRT would free the memory of a constant that an operator copies to an output."""

        def literal(node: Node) -> Node:
            op: Any = node.op
            if node.inputs or node.outputs[0] not in graph.outputs:
                return node
            return replace(node, op=Literal.of(op.operands[0], results=op.results))

        graph, weights = super().subgraph(each)
        return map_nodes(graph, literal), weights

    def emit_while(self, y: Expr, *_: Expr) -> None:
        state = [x.like("input") for x in y.args]
        cond, (body, weights) = map(self.subgraph, [Subgraph(state, state[:1]), *y["subgraphs"]])
        body = replace(body, outputs=(*body.outputs, *body.inputs[len(body.outputs) :]))
        self._calling("WHILE", body=(body, weights), cond=cond)

    def emit_cond(self, y: Expr, *_: Expr) -> None:
        then, otherwise = map(self.subgraph, y["subgraphs"])
        self._calling("IF", **{"else": otherwise, "then": then})
