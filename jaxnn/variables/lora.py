"""Low-rank adapters (Hu et al., arXiv:2106.09685), held beside the kernels that they change."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxnn.core import Graph, Role, WeightSpec
from jaxnn.errors import Error, quoted, require
from jaxnn.layers.linear import matmul
from jaxnn.variables.kinds import Constant, Variables, value_of


def _keys(kernel: str) -> tuple[str, ...]:
    return tuple(f"{kernel}_lora_{part}" for part in ("a", "b", "scale"))


def _is_kernel(spec: WeightSpec) -> bool:
    return spec.role is Role.TRAINABLE and bool(spec.fan_in) and len(spec.shape) > 1


def attach(
    graph: Graph,
    variables: Variables,
    layers: Collection[str] | None,
    rank: int,
    alpha: float,
    seed: int,
) -> None:
    """Gives adapters to the kernels of some layers, or of all. They start without any effect."""
    require(isinstance(rank, int) and rank > 0, f"the rank must be a positive integer, not {rank}")
    kernels = [
        (node.name, spec)
        for node in graph.every_node
        if node.name in (variables if layers is None else layers) and not node.constant
        for spec in filter(_is_kernel, node.op.weights())
        if spec.name in variables.get(node.name, ())
    ]
    if not kernels:
        among = f" among {quoted(sorted(layers))}" if layers else ""
        raise Error(f"has no dense or convolution layer{among}")
    rng = np.random.default_rng(seed)
    for layer, spec in kernels:
        (a, b, scale), own = _keys(spec.name), variables[layer]
        require(a not in own, f"has an adapter on {layer!r} already: start from net.merged()")
        inputs, outputs = math.prod(spec.shape[:-1]), spec.shape[-1]
        down = rng.standard_normal((inputs, rank), np.float32) / math.sqrt(inputs)
        own[a] = nnx.LoRAParam(jnp.asarray(down))
        own[b] = nnx.LoRAParam(jnp.asarray(np.zeros((rank, outputs), np.float32)))
        own[scale] = Constant(jnp.asarray(np.float32(alpha / rank)))


def adapted(kernel: Array, name: str, own: Mapping[str, Any]) -> Array:
    """One of a layer's weights, with its adapter if it has one."""
    if _keys(name)[0] not in own:
        return kernel
    a, b, scale = (value_of(own[key]) for key in _keys(name))
    return kernel + matmul(a * scale, b).reshape(kernel.shape)
