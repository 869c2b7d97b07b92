"""Detectors: of boxes alone, and of boxes with keypoints, with a mask or with an angle."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from jaxnn.data import datasets
from jaxnn.data.datasets.scenes import Detail
from jaxnn.errors import located
from jaxnn.tasks import families, objects, pictures, results, suppression
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.readings.reading import Candidates
from jaxnn.tasks.results import Prediction
from jaxnn.tasks.task import Figure, Outcome, Report, Sheet, Task, register


@dataclass
class _LazyMasks:
    """Measuring takes hundreds of detections, whose masks would not fit in memory together."""

    found: Candidates
    chosen: results.Chosen
    got: Outcome

    def __getitem__(self, index: int) -> np.ndarray:
        rows, classes, boxes, _ = self.chosen
        one = results.Chosen(rows[[index]], classes[[index]], boxes[[index]], None)
        return results.detections(self.found, one, self.got.size, self.got.placement).masks[0]


def _result(predictor: Predictor, got: Outcome) -> Prediction:
    reading = got.reading
    assert reading.decode
    with located(predictor.net.graph.source):
        found = reading.decode(got.outputs, got.size)
    threshold = reading.threshold if predictor.threshold is None else predictor.threshold
    limits = threshold, predictor.overlap, predictor.most_boxes
    chosen = suppression.select(found, reading.suppression, *limits)
    if predictor.defers_masks and found.prototypes is not None:
        result = results.detections(
            replace(found, prototypes=None), chosen, got.size, got.placement
        )
        result.masks = _LazyMasks(found, chosen, got)
    else:
        result = results.detections(found, chosen, got.size, got.placement)
    return replace(result, outputs=got.outputs)


def _report(found: Prediction, sheet: Sheet) -> Report:
    items = list(map(sheet.scored, found.classes, found.scores))
    for n, item in enumerate(items):
        item["box"] = np.float64(found.boxes[n]).round(1).tolist()
        if found.keypoints is not None:
            item["keypoints"] = np.float64(found.keypoints[n]).round(3).tolist()
        if found.corners is not None:
            item["corners"] = np.float64(found.corners[n]).round(1).tolist()
        if found.masks is not None:
            item["mask"] = sheet.save(f"mask{n}.png", found.masks[n])
    if sheet.photo is None:
        return {"detections": items}
    picture = pictures.drawn(sheet.photo, found, sheet.labels)
    return {"detections": items, "saved": sheet.save("out.png", picture)}


def _with_details(name: str, detail: Detail, prefix: str) -> Task:
    figures = {
        f"{prefix}_map50": Figure(f"{prefix} mAP50"),
        f"{prefix}_map50_95": Figure(f"{prefix} mAP50-95", point=None),
    }
    return replace(
        _BOXES,
        name=name,
        dataset=partial(datasets.boxes, detail=detail),
        figures={**_BOXES.figures, **figures},
        planners=families.planners(name),
    )


_BOXES = Task(
    name="detect",
    families=families.READINGS,
    decoders=families.DECODERS,
    input="image",
    result=_result,
    report=_report,
    dataset=datasets.boxes,
    measure=objects.measure,
    figures={"map50": Figure("box mAP50"), "map50_95": Figure("box mAP50-95", point=None)},
)
register(
    replace(_BOXES, planners=families.planners("detect")),
    _with_details("pose", "keypoints", "pose"),
    _with_details("segment", "outlines", "mask"),
    replace(_BOXES, name="obb", dataset=None, measure=None),
)
