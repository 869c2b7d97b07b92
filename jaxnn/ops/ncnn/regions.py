"""The types of two-stage detectors: region proposals, and pooling over one region."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnn.core import Layout, Shape, Weights
from jaxnn.errors import Error
from jaxnn.layers import boxes, regions
from jaxnn.layers.arithmetic import wide
from jaxnn.layers.nms import gather, select
from jaxnn.ops.ncnn import mat
from jaxnn.ops.ncnn.declaration import Layer, param

_RATIOS, _SCALES = (0.5, 1, 2), (8, 16, 32)
_ANCHORS = len(_RATIOS) * len(_SCALES)


class Proposal(Layer, index=24):
    """Faster R-CNN's `after_nms_topN` regions and their scores. Unused ones are zero."""

    casts_inputs = False

    feat_stride: int = param(0, 16)
    base_size: int = param(1, 16)
    pre_nms_topN: int = param(2, 6000)
    after_nms_topN: int = param(3, 300, least=1)
    nms_thresh: float = param(4, 0.7)
    min_size: int = param(5, 16)

    def conform(self, scores: Shape, deltas: Shape, image: Shape) -> Sequence[Shape]:
        _, height, width = scores = mat.viewed(scores, "chw", c=2 * _ANCHORS)
        if math.prod(image) < 3:
            raise Error("needs the height, the width and the scale of the image")
        return scores, mat.viewed(deltas, "chw", c=4 * _ANCHORS, h=height, w=width), image

    def anchors(self, height: int, width: int) -> Array:
        widths = [int(self.base_size / math.sqrt(ratio) + 0.5) for ratio in _RATIOS]
        bases = [(w, int(w * ratio + 0.5)) for w, ratio in zip(widths, _RATIOS)]
        sizes = np.array([np.multiply(base, scale) for base in bases for scale in _SCALES])
        centers = boxes.cells(height, width) * self.feat_stride + self.base_size / 2
        return boxes.from_centers(centers, jnp.asarray(sizes[:, None])).reshape(-1, 4)

    def __call__(
        self, weights: Weights, scores: Array, deltas: Array, image: Array
    ) -> tuple[Array, Array]:
        height, width, scale = wide(image).ravel()[:3]
        deltas = wide(deltas).reshape(_ANCHORS, 4, -1).mT.reshape(-1, 4)
        corners = boxes.shifted(self.anchors(*scores.shape[1:]), deltas)
        corners = jnp.maximum(jnp.minimum(corners, jnp.array([width, height] * 2) - 1), 0)
        large = (corners[:, 2:] - corners[:, :2] + 1 >= self.min_size * scale).all(1)
        scores = wide(scores[_ANCHORS:]).ravel()
        kept, _ = select(
            corners[None],
            jnp.where(large, scores, -jnp.inf)[None],
            max_outputs=self.after_nms_topN,
            iou_threshold=self.nms_thresh,
            top_k=self.pre_nms_topN if self.pre_nms_topN > 0 else -1,
        )
        return gather(corners, kept)[:, None], gather(scores, kept)[:, None, None]


class _RegionPooling(Layer):
    """The second input is the region in the image: x1, y1, x2, y2."""

    needs = Layout.CHANNELS_LAST
    casts_inputs = False

    pooled_width: int = param(0, least=1)
    pooled_height: int = param(1, least=1)
    spatial_scale: float = param(2, 1.0)

    @property
    def size(self) -> tuple[int, int]:
        return self.pooled_height, self.pooled_width

    def conform(self, x: Shape, region: Shape) -> Sequence[Shape]:
        if math.prod(region) < 4:
            raise Error("needs a region of four numbers")
        return mat.viewed(x, "chw"), (math.prod(region),)


class ROIPooling(_RegionPooling, index=28):
    """The maxima over a grid on the region in the second input."""

    def __call__(self, weights: Weights, x: Array, region: Array) -> Array:
        cells = lax.round(wide(region[:4]) * self.spatial_scale)
        return regions.roi_max_pool(wide(x), cells, self.size)


class ROIAlign(_RegionPooling, index=61):
    """The interpolated means over a grid on the region in the second input."""

    sampling_ratio: int = param(3)
    aligned: bool = param(4)
    version: bool = param(5)

    def __call__(self, weights: Weights, x: Array, region: Array) -> Array:
        low, high = jnp.split(wide(region[:4]) * self.spatial_scale - 0.5 * self.aligned, 2)
        return regions.roi_align(
            wide(x),
            jnp.concatenate([low, high if self.aligned else jnp.maximum(high, low + 1)]),
            self.size,
            samples=max(self.sampling_ratio, 0),
            confine_bins=not self.version,
        )


class PSROIPooling(_RegionPooling, index=60):
    """R-FCN's pooling of the region in the second input: each bin has channels of its own."""

    pooled_width: int = param(0, 7, least=1)
    pooled_height: int = param(1, 7, least=1)
    spatial_scale: float = param(2, 0.0625)
    output_dim: int = param(3, least=1)

    def conform(self, x: Shape, region: Shape) -> Sequence[Shape]:
        return super().conform(
            mat.viewed(x, "chw", c=self.output_dim * math.prod(self.size)), region
        )

    def __call__(self, weights: Weights, x: Array, region: Array) -> Array:
        cells = lax.round(wide(region[:4]) + np.array([0, 0, 1, 1])) * self.spatial_scale
        return regions.position_sensitive_pool(wide(x), cells, self.size)
