"""Under `jax.shard_map`, an array's type says over which axes of the mesh its value varies."""

from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def varying_like(tree: Tree, *others: Any) -> Tree:
    """The arrays of a tree, typed as varying over every axis that any of them or the others does.

    JAX does this for the operands of its own primitives, and the transpose of the cast is what sums
    a replicated weight's gradient over the devices. A loop's initial state needs it too.
    """

    def axes(x: Any) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    every = frozenset[Any]().union(*map(axes, jax.tree.leaves((tree, others))))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(every - axes(x)), to="varying"), tree)
