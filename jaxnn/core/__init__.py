"""Graphs and their ops, whatever the format: what they hold, how they are built and run."""

from jaxnn.core.builder import Builder, map_nodes, rewrite
from jaxnn.core.dialect import (
    Arrays,
    Dialect,
    Files,
    Int8Rule,
    Job,
    Memory,
    Peepholes,
    QuantizationOptions,
    Quantizer,
)
from jaxnn.core.dispatch import rules
from jaxnn.core.graph import Graph, Model, Names, Signature, Tie, Variable, unique_keys
from jaxnn.core.node import Node
from jaxnn.core.op import AxisOp, Batch, Feeds, Layout, Op
from jaxnn.core.tensor import Source, Tensor
from jaxnn.core.weights import BLOB_SCALE, KernelQuantization, NetWeights, Role, Weights, WeightSpec
from jaxnn.layers.shapes import Shape
