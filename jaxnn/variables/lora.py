"""Low-rank adapters (Hu et al., arXiv:2106.09685), held beside the kernels that they change."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxnn.core import Graph, Role, Shape, WeightSpec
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
        is_free = spec.name not in adapted_kernels(variables[layer])
        require(is_free, f"has an adapter on {layer!r} already: start from net.merged()")
        variables[layer] |= _adapter(spec.name, spec.shape, rank, alpha / rank, rng)


def _adapter(
    kernel: str, shape: Shape, rank: int, scale: Any, rng: np.random.Generator
) -> dict[str, nnx.Variable]:
    inputs = math.prod(shape[:-1])
    a = rng.standard_normal((inputs, rank), np.float32) / math.sqrt(inputs)
    arrays = (jnp.asarray(x, jnp.float32) for x in (a, np.zeros((rank, shape[-1])), scale))
    kinds = nnx.LoRAParam, nnx.LoRAParam, Constant
    return {key: kind(x) for key, kind, x in zip(_keys(kernel), kinds, arrays)}


def adapted_kernels(own: Mapping[str, Any]) -> list[str]:
    return [name for name in own if _keys(name)[0] in own]


def restarted(own: Mapping[str, Any], kernel: str, shape: Shape) -> dict[str, nnx.Variable]:
    """An adapter of the same rank and scale, without any effect, for a kernel of a new shape."""
    _, b, scale = (value_of(own[key]) for key in _keys(kernel))
    return _adapter(kernel, shape, len(b), scale, np.random.default_rng(0))


def scaled(own: Mapping[str, Any], kernel: str, factor: Any) -> dict[str, nnx.Variable]:
    """A kernel and its adapter, with a factor on each output."""
    a, b, scale = _keys(kernel)
    changed = {key: type(own[key])(value_of(own[key]) * factor) for key in (kernel, b)}
    return {a: own[a], **changed, scale: own[scale]}


def adapted(kernel: Array, name: str, own: Mapping[str, Any]) -> Array:
    """One of a layer's weights, with its adapter if it has one."""
    if _keys(name)[0] not in own:
        return kernel
    return kernel + matmul(*factors(name, own)).reshape(kernel.shape)


def factors(kernel: str, own: Mapping[str, Any]) -> tuple[Array, Array]:
    a, b, scale = (value_of(own[key]) for key in _keys(kernel))
    return a * scale, b
