"""What a new net's variables keep of an old net's: adapters, BatchNorm, and which of them train."""

from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxnn.core import Weights
from jaxnn.variables import batch_norm, lora
from jaxnn.variables.kinds import value_of

Own = dict[str, nnx.Variable]


def inherited(plain: Own, old: Own, before: Weights, *, in_floats: bool) -> Own:
    """A layer's variables, which compute as `plain` does, and have what `old` adds to a file's.

    `before` has the weights that `old` merges to. A pass that only scales a kernel's outputs, as
    folding does, leaves its adapter and its BatchNorm as they were trained. After any other change
    the adapter starts again from the merged kernel, and the BatchNorm is left folded, as it
    is in a net that does not compute `in_floats`.
    """
    after = {name: value_of(x) for name, x in plain.items()}
    own = {
        name: nnx.Param(after[name]) if isinstance(old.get(name), nnx.Param) else x
        for name, x in plain.items()
    }
    if batch_norm.is_put_back(old):
        factor = _factor(before.get("weight"), after.get("weight"))
        if in_floats and factor is not None:
            shift = after["bias"] - before["bias"] * factor
            return own | old | batch_norm.followed_by(old, factor, shift)
        before = {}
    for name in lora.adapted_kernels(old):
        if (factor := _factor(before.get(name), after.get(name))) is not None:
            own |= lora.scaled(old, name, factor)
        elif name in own:
            own |= lora.restarted(old, name, after[name].shape)
    return own


def _factor(before: Any, after: Any) -> Any:
    """What each output of a kernel has been multiplied by, if that is all that changed."""
    if before is None or np.shape(before) != np.shape(after):
        return None
    if before is after:
        return np.float32(1)
    if isinstance(after, jax.core.Tracer):
        return None
    old, new = (np.asarray(x, float).reshape(-1, x.shape[-1]) for x in (before, after))
    squares = (old * old).sum(0)
    factor = np.divide((old * new).sum(0), squares, np.ones_like(squares), where=squares > 0)
    return factor.astype(np.float32) if np.allclose(old * factor, new, 1e-6, 0) else None
