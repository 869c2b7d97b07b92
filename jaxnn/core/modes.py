"""Running layers whatever modes of JAX the caller has switched on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import PartitionSpec, auto_axes, use_abstract_mesh


def with_automatic_sharding(function: Callable[..., Any], weights: Any, inputs: Any) -> Any:
    """Under an explicit mesh, leaves the sharding between the layers to the compiler.

    A result is split along the batch as the inputs are, and is otherwise whole.
    """
    types = [jax.typeof(x) for x in jax.tree.leaves((inputs, weights))]
    meshes = [jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in types)]
    if not (mesh := next((each for each in meshes if each.explicit_axes), None)):
        return function(weights, inputs)
    batches = [t for t in types[: len(jax.tree.leaves(inputs))] if any(t.sharding.spec[:1])]

    def spec(y: Any) -> PartitionSpec:
        alike = (t.sharding.spec[:1] for t in batches if t.shape[:1] == y.shape[:1])
        return PartitionSpec(*next(alike, ()))

    with use_abstract_mesh(mesh):
        automatic = partial(auto_axes, function, axes=mesh.explicit_axes)
        specs: Any = PartitionSpec()
        if batches:
            specs = jax.tree.map(
                spec, jax.eval_shape(automatic(out_sharding=specs), weights, inputs)
            )
        return automatic(out_sharding=specs)(weights, inputs)
