"""The attention types. A key or value cache is `(heads, length, size)`, and may be empty."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxnn import layers
from jaxnn.core import Shape, Weights, WeightSpec
from jaxnn.errors import Error, require
from jaxnn.layers.arithmetic import biased
from jaxnn.layers.integer import int8
from jaxnn.layers.linear import matmul
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.declaration import Layer, exactly, param, remaining_size
from jaxnn.ops.ncnn.int8 import BlockQuantizable, Quantizable, scale_of
from jaxnn.ops.ncnn.linear import matrix


class Attention(Layer):
    """The last inputs are the mask, if there is one, and then the two caches."""

    attn_mask: bool = param(5)
    kv_cache: bool = param(7)

    @property
    def extras(self) -> int:
        return self.attn_mask + 2 * self.kv_cache

    def optional_inputs(self, inputs: Sequence[str]) -> Sequence[str]:
        return inputs[-2:] if self.kv_cache else ()

    def unpack(self, inputs: Sequence[Array]) -> tuple[Sequence[Array], Array | None, list[Array]]:
        """The sequences, the mask, and the caches unless they are empty."""
        count = len(inputs) - self.extras
        caches = [cache for cache in inputs[count + self.attn_mask :] if cache.size]
        if len(caches) == 1:
            raise Error("needs both of its caches, or neither")
        require(all(cache.ndim == 3 for cache in caches), "expects caches (heads, length, size)")
        return inputs[:count], inputs[count] if self.attn_mask else None, caches

    def __call__(self, weights: Weights, *inputs: Array) -> tuple[Array, ...]:
        sequences, mask, caches = self.unpack(inputs)
        query, *current = self.heads(weights, sequences)
        key, value = [jnp.concatenate(pair, 1) for pair in paired(caches, current)] or current
        return self.attend(weights, query, key, value, mask), key, value

    def heads(self, weights: Weights, sequences: Sequence[Array]) -> Sequence[Array]:
        """The query, and the new keys and values, each `(heads, length, size)`."""
        return sequences

    def attend(self, weights: Weights, *arrays: Any) -> Array:
        """The output, from the query, all the keys and values, and the mask."""
        raise NotImplementedError


def paired(caches: Sequence[Array], current: Sequence[Array]) -> list[tuple[Array, Array]]:
    for cache, x in zip(caches, current):
        require(cache.shape[::2] == x.shape[::2], f"expects a cache ({len(x)}, n, {x.shape[2]})")
    return list(zip(caches, current))


class SDPA(Attention, Quantizable, index=108):
    """Scaled dot-product attention of a query, a key and a value, each `(heads, length, size)`."""

    scale: float = param(6)
    int8_scale_term: int = param(18, int8=2)

    def arity(self) -> range:
        return exactly(3 + self.extras)

    def conform(self, *shapes: Shape) -> Sequence[Shape]:
        return [*(mat.viewed(shape, "chw") for shape in shapes[:3]), *shapes[3:]]

    def attend(self, weights: Weights, *arrays: Any) -> Array:
        scale = self.scale or arrays[0].shape[-1] ** -0.5
        product = int8.dynamic_matmul if self.int8_mode else matmul
        return layers.attention(*arrays, scale=scale, product=product)


class MultiHeadAttention(Attention, BlockQuantizable, index=79):
    """Attention with its four projections, of one to three inputs `(length, features)`."""

    embed_dim: int = param(0, least=1)
    num_heads: int = param(1, 1, least=1)
    weight_data_size: int = param(2)
    kdim: int = param(3, like="embed_dim")
    vdim: int = param(4, like="embed_dim")
    scale: float = param(6, None)
    quantize_term: int = param(18, int8=2)

    @property
    def qdim(self) -> int:
        return remaining_size(self.weight_data_size, self.embed_dim)

    def check(self) -> None:
        super().check()
        if self.embed_dim % self.num_heads:
            raise Error(f"cannot split {self.embed_dim} features into {self.num_heads} heads")

    def arity(self) -> range:
        return range(1 + self.extras, 4 + self.extras)

    def weights(self) -> Iterator[WeightSpec]:
        kernels = []
        for name, inputs, outputs in [
            ("q", self.qdim, self.embed_dim),
            ("k", self.kdim, self.embed_dim),
            ("v", self.vdim, self.embed_dim),
            ("out", self.embed_dim, self.qdim),
        ]:
            kernels.append(self.with_scales(matrix(f"{name}_weight", inputs, outputs)))
            yield from (kernels[-1], WeightSpec(f"{name}_bias", (outputs,)))
        if self.blocks:
            yield from self.block_scales(*kernels)
        elif self.int8_mode:
            yield from map(scale_of, kernels, [*[(self.embed_dim,)] * 3, (1,)])

    def project(self, weights: Weights, name: str, x: Array) -> Array:
        width = {"q": self.qdim, "k": self.kdim, "v": self.vdim, "out": self.embed_dim}[name]
        x, kernel = x.reshape(mat.viewed(x.shape, "hw", w=width)), f"{name}_weight"
        if self.blocks:
            y = self.block_product(weights, kernel, x)
        elif self.int8_mode:
            integers = int8.dynamic(x, -1 if name == "out" else (0, 1))
            y = int8.matmul(integers, self.kernel(weights, kernel))
        else:
            y = matmul(x, weights[kernel])
        return biased(y, weights[f"{name}_bias"])

    def split(self, weights: Weights, name: str, x: Array) -> Array:
        y = self.project(weights, name, x)
        return y.reshape(len(y), self.num_heads, -1).swapaxes(0, 1)

    def heads(self, weights: Weights, sequences: Sequence[Array]) -> Sequence[Array]:
        inputs = zip("qkv", (*sequences, sequences[-1], sequences[-1]))
        return [self.split(weights, name, x) for name, x in inputs]

    def attend(self, weights: Weights, *arrays: Any) -> Array:
        scale = arrays[1].shape[-1] ** -0.5 if self.scale is None else self.scale
        product = int8.dynamic_matmul if self.int8_mode and not self.blocks else matmul
        y = layers.attention(*arrays, scale=scale, product=product)
        return self.project(weights, "out", y.swapaxes(0, 1).reshape(-1, self.embed_dim))

    def __call__(self, weights: Weights, *inputs: Array) -> tuple[Array, ...]:
        sequences, mask, caches = self.unpack(inputs)
        if not caches or len(sequences) == 1:
            return super().__call__(weights, *inputs)
        # Cross-attention projects its memory on the first call only.
        require(caches[1].shape[::2] == caches[0].shape[::2], "needs caches of one shape")
        return self.attend(weights, self.split(weights, "q", sequences[0]), *caches, mask), *caches


class RotaryEmbed(Layer, index=109):
    """Rotates `(heads, length, size)` by the cosines and sines in two more inputs."""

    interleaved: bool = param(0)

    def conform(self, x: Shape, *tables: Shape) -> Sequence[Shape]:
        require(len(x) > 1, "expects shape (heads, length, size)")
        return [x, *(mat.viewed(shape, "hw") for shape in tables)]

    def __call__(self, weights: Weights, x: Array, cos: Array, sin: Array) -> Array:
        length = mat.sizes(x.shape)["h"]
        y = layers.rotary_embedding(x, cos[:length], sin[:length], interleaved=self.interleaved)
        return y.reshape(x.shape)
