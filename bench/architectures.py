"""Well-known architectures in plain Flax, for exporting. Images are `(batch, h, w, channels)`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array


class ConvNorm(nnx.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        stride: int = 1,
        *,
        groups: int = 1,
        rngs: nnx.Rngs,
    ) -> None:
        self.conv = nnx.Conv(
            inputs,
            outputs,
            (size, size),
            stride,
            padding=size // 2,
            feature_group_count=groups,
            use_bias=False,
            rngs=rngs,
        )
        self.norm = nnx.BatchNorm(outputs, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        return self.norm(self.conv(x))


class Residual(nnx.Module):
    def __init__(
        self, inputs: int, width: int, stride: int, *, bottleneck: bool, rngs: nnx.Rngs
    ) -> None:
        self.outputs = 4 * width if bottleneck else width
        plan = [(inputs, width, 3, stride), (width, width, 3, 1)]
        if bottleneck:
            plan = [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
        self.layers = nnx.List([ConvNorm(*each, rngs=rngs) for each in plan])
        changes = stride > 1 or inputs != self.outputs
        self.shortcut = nnx.data(
            ConvNorm(inputs, self.outputs, 1, stride, rngs=rngs) if changes else None
        )

    def __call__(self, x: Array) -> Array:
        y = self.layers[0](x)
        for layer in self.layers[1:]:
            y = layer(nnx.relu(y))
        return nnx.relu(y + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    """He et al., arXiv:1512.03385. The defaults give ResNet-18."""

    def __init__(
        self,
        depths: Sequence[int] = (2, 2, 2, 2),
        width: int = 64,
        *,
        bottleneck: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.stem, self.blocks, inputs = (
            ConvNorm(3, width, 7, 2, rngs=rngs),
            nnx.List[Residual](),
            width,
        )
        for stage, depth in enumerate(depths):
            for index in range(depth):
                stride = 2 if stage and not index else 1
                self.blocks.append(
                    Residual(inputs, width << stage, stride, bottleneck=bottleneck, rngs=rngs)
                )
                inputs = self.blocks[-1].outputs
        self.head = nnx.Linear(inputs, 1000, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


class InvertedResidual(nnx.Module):
    def __init__(
        self,
        inputs: int,
        size: int,
        hidden: int,
        outputs: int,
        squeezed: int,
        activation: Callable[[Array], Array],
        stride: int,
        rngs: nnx.Rngs,
    ) -> None:
        self.expand = nnx.data(ConvNorm(inputs, hidden, 1, rngs=rngs) if hidden != inputs else None)
        self.depthwise = ConvNorm(hidden, hidden, size, stride, groups=hidden, rngs=rngs)
        sizes = [(hidden, squeezed), (squeezed, hidden)] if squeezed else []
        self.excite = nnx.List([nnx.Conv(*pair, (1, 1), rngs=rngs) for pair in sizes])
        self.project, self.activation = ConvNorm(hidden, outputs, 1, rngs=rngs), activation

    def __call__(self, x: Array) -> Array:
        y = self.activation(self.expand(x)) if self.expand else x
        y = self.activation(self.depthwise(y))
        if self.excite:
            y *= nnx.hard_sigmoid(
                self.excite[1](nnx.relu(self.excite[0](y.mean((1, 2), keepdims=True))))
            )
        y = self.project(y)
        return x + y if x.shape == y.shape else y


MOBILENET_V3_SMALL: list[Any] = [
    (3, 16, 16, 8, nnx.relu, 2),
    (3, 72, 24, 0, nnx.relu, 2),
    (3, 88, 24, 0, nnx.relu, 1),
    (5, 96, 40, 24, nnx.hard_swish, 2),
    *[(5, 240, 40, 64, nnx.hard_swish, 1)] * 2,
    (5, 120, 48, 32, nnx.hard_swish, 1),
    (5, 144, 48, 40, nnx.hard_swish, 1),
    (5, 288, 96, 72, nnx.hard_swish, 2),
    *[(5, 576, 96, 144, nnx.hard_swish, 1)] * 2,
]


class MobileNetV3(nnx.Module):
    """Howard et al., arXiv:1905.02244."""

    def __init__(self, plan: Sequence[Any] = MOBILENET_V3_SMALL, *, rngs: nnx.Rngs) -> None:
        self.stem, widths = ConvNorm(3, 16, 3, 2, rngs=rngs), [16, *(row[2] for row in plan)]
        rows: list[Any] = [[n, *row, rngs] for n, row in zip(widths, plan)]
        self.blocks = nnx.List([InvertedResidual(*row) for row in rows])
        self.last = ConvNorm(widths[-1], 6 * widths[-1], 1, rngs=rngs)
        self.hidden, self.head = (
            nnx.Linear(6 * widths[-1], 1024, rngs=rngs),
            nnx.Linear(1024, 1000, rngs=rngs),
        )

    def __call__(self, x: Array) -> Array:
        x = nnx.hard_swish(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(nnx.hard_swish(self.hidden(nnx.hard_swish(self.last(x)).mean((1, 2)))))


class UNet(nnx.Module):
    """After Ronneberger et al., arXiv:1505.04597, with both usual ways to enlarge."""

    def __init__(self, width: int = 8, *, rngs: nnx.Rngs) -> None:
        self.down = nnx.List([nnx.Conv(n, width, (3, 3), rngs=rngs) for n in (3, width, width)])
        self.norm = nnx.GroupNorm(width, 4, rngs=rngs)
        self.spread = nnx.ConvTranspose(width, width, (3, 3), 2, rngs=rngs)
        self.up = nnx.List([nnx.Conv(2 * width, n, (3, 3), rngs=rngs) for n in (width, 2)])

    def __call__(self, x: Array) -> Array:
        first = nnx.silu(self.norm(self.down[0](x)))
        second = nnx.relu(self.down[1](nnx.max_pool(first, (2, 2), (2, 2))))
        third = nnx.leaky_relu(self.down[2](nnx.avg_pool(second, (2, 2), (2, 2))))
        y = nnx.relu(self.up[0](jnp.concatenate([self.spread(third), second], -1)))
        y = jax.image.resize(y, first.shape, "bilinear")
        return nnx.softmax(self.up[1](jnp.concatenate([y, first], -1)))


class Transformer(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.hidden, self.out = (
            nnx.Linear(width, 2 * width, rngs=rngs),
            nnx.Linear(2 * width, width, rngs=rngs),
        )

    def __call__(self, x: Array) -> Array:
        x += self.attention(self.norms[0](x))
        return x + self.out(nnx.gelu(self.hidden(self.norms[1](x))))


class ViT(nnx.Module):
    """Dosovitskiy et al., arXiv:2010.11929."""

    def __init__(
        self, size: int = 32, patch: int = 8, width: int = 24, depth: int = 2, *, rngs: nnx.Rngs
    ) -> None:
        self.patches = nnx.Conv(3, width, (patch, patch), patch, rngs=rngs)
        self.token = nnx.Param(rngs.normal((1, 1, width)))
        self.places = nnx.Param(rngs.normal((1, (size // patch) ** 2 + 1, width)))
        self.blocks = nnx.List([Transformer(width, 3, rngs) for _ in range(depth)])
        self.norm, self.head = nnx.LayerNorm(width, rngs=rngs), nnx.Linear(width, 10, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = self.patches(x).reshape(len(x), -1, self.token.shape[-1])
        x = jnp.concatenate([jnp.tile(self.token[...], (len(x), 1, 1)), x], 1) + self.places[...]
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)[:, 0])


class AudioNet(nnx.Module):
    """Dilated, gated convolutions of `(batch, time, 1)`, and a GRU."""

    def __init__(self, width: int = 8, *, rngs: nnx.Rngs) -> None:
        self.stem = nnx.Conv(1, width, 16, 8, rngs=rngs)
        self.gated = nnx.List(
            [
                nnx.Conv(width, 2 * width, 3, kernel_dilation=d, padding="CAUSAL", rngs=rngs)
                for d in (1, 2)
            ]
        )
        self.norm, self.cell = nnx.RMSNorm(width, rngs=rngs), nnx.GRUCell(width, width, rngs=rngs)
        self.head = nnx.Linear(width, 5, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        x = nnx.elu(self.stem(x))
        for layer in self.gated:
            x += nnx.glu(layer(x))
        x = self.norm(nnx.max_pool(x, (4,), (4,)))
        state, _ = jax.lax.scan(
            lambda state, row: self.cell(state, row), jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1)
        )
        return nnx.log_softmax(self.head(state))
