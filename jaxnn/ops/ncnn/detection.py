"""The detection types. They load and save, but do not run."""

from jaxnn.ops.ncnn.declaration import MANY, Floats, Layer, param


class _Opaque(Layer):
    @property
    def obstacle(self) -> str:
        return "jaxnn does not compute detection layers"

    def arity(self) -> range:
        return range(1, MANY + 1)


class PriorBox(_Opaque, index=48):
    """SSD's default boxes."""

    min_sizes: Floats = param(0, ())
    max_sizes: Floats = param(1, ())
    aspect_ratios: Floats = param(2, ())


class DetectionOutput(_Opaque, index=49):
    """SSD's decoding and suppression."""


class YoloDetectionOutput(_Opaque, index=56):
    """YOLOv2's decoding and suppression."""


class Yolov3DetectionOutput(_Opaque, index=59):
    """YOLOv3's decoding and suppression."""


class Proposal(_Opaque, index=24):
    """Faster R-CNN's region proposals."""


class ROIPooling(_Opaque, index=28):
    """The maxima over a grid on a region."""


class ROIAlign(_Opaque, index=61):
    """The interpolated means over a grid on a region."""


class PSROIPooling(_Opaque, index=60):
    """R-FCN's position-sensitive pooling."""
