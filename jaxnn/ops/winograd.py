"""When `compile` transforms a kernel for Winograd's convolution, in either format."""

from dataclasses import dataclass

from jaxnn.layers import cpu, cpu_convolution, winograd
from jaxnn.layers.trilinear import Geometry
from jaxnn.op import Weights


@dataclass(frozen=True)
class WinogradKernel:
    """Replaces the kernel with its transform, which has an axis fewer."""

    tile: int

    def __call__(self, weights: Weights) -> Weights:
        return {**weights, "weight": winograd.transform_kernel(weights["weight"], self.tile)}


def preparation(geometry: Geometry) -> WinogradKernel | None:
    tile = cpu_convolution.winograd_tile(geometry) if cpu.in_use() else None
    return WinogradKernel(tile) if tile else None
