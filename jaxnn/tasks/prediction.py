"""From a photo or a recording to what a model finds in it."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxnn.core import Shape
from jaxnn.core.disk_cache import cached
from jaxnn.data.sounds import Recording, Sound
from jaxnn.errors import Error, located, require
from jaxnn.image import Placement
from jaxnn.net import Net, compile_for_any_weights, dtype_of, is_measuring, unpack
from jaxnn.tasks import inputs, recognition, scaling, shades, tiles
from jaxnn.tasks.preprocessing import OWN_SIZE, Preprocessing
from jaxnn.tasks.readings import anchors, posenet
from jaxnn.tasks.readings.reading import Candidates, Reading, Sizes, as_image
from jaxnn.tasks.results import Prediction
from jaxnn.tasks.runtime import in_runtime
from jaxnn.tasks.sizes import QuickAtFirst
from jaxnn.tasks.task import TASKS, Outcome

_OVERLAP = 0.5
_GRAY, _TEST_SIDE = 114, 64
Run = Callable[[Any], Sequence[Any]]


class UnknownScalingError(Error):
    """Nothing tells the mean and the norm."""


class Predictor:
    """A function from a photo, `(h, w, 3)` RGB bytes, a `Sound` or a file's path to a `Prediction`.

    Args:
        net: A model of one input, whose `metadata` gives the preprocessing and perhaps the task.
        size: The height and width to run at, or "photo". By default, those of the file.
            For a model of waveforms of any length, the number of samples.
        threshold: The lowest score of a detection. By default, that of the model's family.
        overlap: The IoU above which the lesser of two boxes of a class is dropped.
        most_boxes: How many detections to keep at most. By default, all.
        runtime: Runs the model in the runtime of its format, such as ncnn or LiteRT.

    >>> predict = Predictor(jaxnn.tasks.describe(net, norm=1 / 255))
    >>> int(predict(jaxnn.image.load("digits/3/0.png")).classes[0])
    3
    """

    def __init__(
        self,
        net: Net,
        *,
        size: Sequence[int] | str | None = None,
        threshold: float | None = None,
        overlap: float = _OVERLAP,
        most_boxes: int | None = None,
        runtime: bool = False,
    ) -> None:
        net = nnx.view(net, use_running_average=True) if is_measuring(net) else net
        net = posenet.without_decoder(net)
        self.net, self._graph, self.kind = net, net.graph, inputs.kind_for(net)
        self.size, self.threshold, self.runtime = size, threshold, runtime
        self.overlap, self.most_boxes = overlap, most_boxes
        self._readings: dict[Shape, Reading] = {}
        self.confirmed_anchors: Sizes = ()
        self.defers_masks = self._is_on_trial = False
        self._run = in_runtime(net) if runtime else _compiled(net, isinstance(size, str))

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """What the net's description says, or else what its layers show. It prints with that."""
        if (how := self.assumed).is_known:
            return how
        if self.reading().task == "image" and self.tiling and self.tiling.scale > 1:
            found = scaling.of_upscaler(how, self.tiling.scale, lambda x, y: self.fed(x)(y).image)
            if found:
                return found
        raise UnknownScalingError(
            f"{self._graph.source}: does not say how its app scales pixels, and its layers do not "
            "show it: give `describe(norm=...)`, such as 1/255, or 1 for pixels as they are, and "
            "`describe(mean=...)` and `describe(order='bgr')` if the app has those too"
        )

    @cached_property
    def assumed(self) -> Preprocessing:
        """The preprocessing, or a stand-in if that is not known."""
        return self.kind.preprocessing(self)

    def photo_preprocessing(self) -> Preprocessing:
        """If it is not known, it gives pixels from 0 to 1, which overflow no model."""
        key = unpack(self.net), self._graph.metadata, dtype_of(self.net), self.size, self.runtime
        return cached(self._from_layers, key)

    def _from_layers(self) -> Preprocessing:
        how = self._as_upscaler() or Preprocessing.of(self.net, self.size or self._usual_size())
        if how.is_known:
            return how
        size, neutral = how.size or (tiles.TILE,) * 2, replace(how, norm=(1 / 255,))
        with suppress(Error):
            found = scaling.of_graph(self.net, how, size)
            return (
                found
                or scaling.of_family(self.net, how, size, self.photo_reading(neutral, size))
                or neutral
            )
        return neutral

    def fed(self, how: Preprocessing, anchors: Sizes = ()) -> "Predictor":
        """The same predictor with another mean, norm or order, and with anchors taken on trust."""
        other = copy.copy(self)
        other.preprocessing, other.confirmed_anchors = how, anchors or self.confirmed_anchors
        other._is_on_trial = True
        vars(other).pop("output_scaling", None)
        return other

    def with_room_for(self, boxes: int) -> "Predictor":
        """The same predictor, but keeping so many detections, whose masks it makes on demand."""
        other = copy.copy(self)
        other.defers_masks = True
        other.most_boxes = self.most_boxes and max(self.most_boxes, boxes)
        return other

    def replaying(self, outputs: Sequence[np.ndarray]) -> "Predictor":
        """For a photo whose outputs are known: the same predictor with the default overlap."""
        other = copy.copy(self)
        other.overlap, other._run = _OVERLAP, lambda _: outputs
        return other

    def counted(self, count: Callable[[], None]) -> "Predictor":
        """The same predictor, which calls `count` each time that it runs the model."""

        def run(x: Any) -> Sequence[Any]:
            count()
            return self._run(x)

        other = copy.copy(self)
        other._run = run
        return other

    def _as_upscaler(self) -> Preprocessing | None:
        """A model that declares no size needs none if it enlarges whatever it gets."""
        if self.size is None and self.net.input_shapes == (None,):
            with suppress(Error):
                how = Preprocessing.of(self.net, OWN_SIZE)
                shapes = self.shapes(how, (tiles.TILE, tiles.TILE))
                if [len(shape) for shape in shapes] == [3] and min(shapes[0][1:]) > tiles.TILE:
                    return how
        return None

    def _usual_size(self) -> Shape | None:
        """For a model that declares none, the size of a task that it turns out to have."""
        net = self.net
        if net.inputs[1:] or (net.input_shapes[0] and not self._graph.free_axes(net.inputs[0])):
            return None
        return next(filter(None, (task.size(self) for task in TASKS.values() if task.size)), None)

    def reading(self, size: Sequence[int] | None = None) -> Reading:
        """What the outputs are taken to mean at an input size. It prints with its reason."""
        size = tuple(size or self.assumed.size or (tiles.TILE,) * 2)
        if size not in self._readings:
            self._readings[size] = self.kind.reading(self, self.assumed, size)
        return self._readings[size]

    def __call__(self, data: np.ndarray | Sound | Recording | str | os.PathLike[str]) -> Prediction:
        if isinstance(data, str | os.PathLike):
            data = (kind := inputs.kind_of(Path(data))).files.read(Path(data))
        else:
            kind = inputs.SOUND if isinstance(data, Sound | Recording) else inputs.PHOTO
        return kind.predict(self, data)[1]

    def of_arrays(self, data: Any) -> tuple[Reading, Prediction]:
        """For inputs that are ready. Boxes are in the pixels of the input, if that is an image."""
        outputs, graph = self.outputs(data), self._graph
        is_image = np.ndim(data) == 3
        size = as_image(graph, data, graph.inputs[0]).shape[:2] if is_image else (1, 1)
        with located(graph.source):
            reading = recognition.read(graph, outputs, size, self.net.metadata.get("task"))
        if TASKS[reading.task].input not in (("any", "image") if is_image else ("any",)):
            reading = Reading("arrays", "the input is no photo")
        return self._result(data, Outcome(outputs, reading, size, Placement(size, size, (0, 0))))

    def of_photo(self, photo: np.ndarray) -> tuple[Reading, Prediction]:
        """The prediction, after what the outputs were taken to mean."""
        require(
            self.kind == inputs.PHOTO,
            f"{self._graph.source}: takes recordings, such as `Sound(samples, rate)`, not photos",
        )
        how = self.preprocessing
        if self.tiling:
            tile = how.size or self.tiling.tile_for(photo.shape[:2])
            result = tiles.in_tiles(self._enlarge, photo, tile, self.tiling)
            return self.reading(), Prediction(image=shades.stretched(result))
        if predict := TASKS[self.reading().task].predict:
            return self.reading(), predict(self, photo)
        size = how.size or photo.shape[:2]
        fitted, placement = (reading := self.reading(size)).fit(photo, size)
        x = how.normalize(fitted)
        return self._result(x, Outcome(self.outputs(x), reading, size, placement))

    @cached_property
    def tiling(self) -> tiles.Tiling | None:
        """An upscaler runs on the photo as it is, unless a size was asked for."""
        how = self.assumed
        if (how.size and self.size) or self.reading().task != "image":
            return None

        def output_height(height: int) -> int:
            (shape,) = self.shapes(how, (height, how.size[1] if how.size else height))
            return len(as_image(self._graph, np.broadcast_to(0, shape)))

        height, found = (how.size or [tiles.TILE])[0], None
        with suppress(Error):  # Only a second size tells a margin, and many files take one.
            found = tiles.tiling_of(output_height, height, fixed=False)
        found = found or tiles.tiling_of(output_height, height, fixed=True)
        return found if found and (found.scale > 1 or not (how.size or found.margin)) else None

    @cached_property
    def output_scaling(self) -> Preprocessing:
        """How the picture that the model gives is normalised, which need not be as its input."""
        how, tiling = self.preprocessing, self.tiling
        size = how.size or (tiling.tile_for((_TEST_SIDE,) * 2) if tiling else (tiles.TILE,) * 2)
        found = shades.scaling_of_output(how, size, self._image)
        if not (found or self._is_on_trial or self.net.metadata.get("task")):
            raise Error(f"{self._graph.source}: {shades.UNKNOWN}")
        return found or how

    def outputs(self, x: Any) -> list[np.ndarray]:
        """The model's own, for an input that is ready."""
        return [np.asarray(y) for y in self._run(x)]

    def shapes(self, how: Preprocessing, size: Shape) -> list[Shape]:
        """Those of the outputs, for a photo of that size."""
        x = jax.eval_shape(how.normalize, jax.ShapeDtypeStruct((*size, 3), np.uint8))
        return cached(
            lambda: [y.shape for y in jax.tree.leaves(jax.eval_shape(self.net, x))],
            self._graph,
            repr(x),
        )

    def photo_reading(self, how: Preprocessing, size: Shape) -> Reading:
        """By what the model gives for a blank photo."""

        def run(photo: np.ndarray) -> list[np.ndarray]:
            return self.outputs(how.normalize(photo))

        blank = run(np.full((*size, 3), _GRAY, np.uint8))
        with located(self._graph.source):
            return recognition.read(self._graph, blank, size, self.net.metadata.get("task"), run)

    def _enlarge(self, tile: np.ndarray) -> np.ndarray:
        return shades.picture(self._image(tile), self.output_scaling)

    def _image(self, tile: np.ndarray) -> np.ndarray:
        x = self.preprocessing.normalize(tile)
        y = as_image(self._graph, self.outputs(x)[0])
        if self.tiling and self.reading().is_residual:
            y = y + tiles.enlarged(as_image(self._graph, x, self.net.inputs[0]), self.tiling)
        return y

    def _result(self, x: Any, got: Outcome) -> tuple[Reading, Prediction]:
        self._check_anchors(x, got)
        return got.reading, TASKS[got.reading.task].result(self, got)

    def _check_anchors(self, x: Any, got: Outcome) -> None:
        """No box is given from assumed anchors before a photo has confirmed those."""
        outputs, reading, size, _ = got
        if not (decode := reading.decode) or not reading.assumed_anchors or self.confirmed_anchors:
            return
        picture = as_image(self._graph, np.asarray(x), self.net.inputs[0])

        def detect(other: np.ndarray) -> Candidates:
            is_first = other.shape != np.shape(x)
            return decode(self.outputs(other.transpose(2, 0, 1) if is_first else other), size)

        found = decode(outputs, size)
        # A face's box takes in what is hidden of it, and so does not end at a cut.
        if anchors.agree(found) and (
            reading.task == "pose" or anchors.have_their_scale(found, picture, detect)
        ):
            self.confirmed_anchors = reading.assumed_anchors
        elif found.scores.max() >= min(self.threshold or 1, reading.threshold):
            with located(self._graph.source):
                raise anchors.request(reading.assumed_anchors)


def _compiled(net: Net, for_many_sizes: bool) -> Run:
    run = compile_for_any_weights(net)
    return partial(_as_list, QuickAtFirst(net, run) if for_many_sizes else run)


def _as_list(function: Callable[..., Any], x: Any) -> list[Any]:
    y = function(x)
    return list(y.values() if isinstance(y, dict) else y if isinstance(y, tuple) else [y])
