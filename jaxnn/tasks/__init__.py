"""What a model means: describing it, running it on photos, measuring it and fine-tuning it."""

from jaxnn.tasks import classify, detect, semantic, upscale, vectors  # noqa: F401 (they register)
from jaxnn.tasks.description import describe
from jaxnn.tasks.finetuning import finetune
from jaxnn.tasks.prediction import Predictor
from jaxnn.tasks.results import Prediction
from jaxnn.tasks.settling import evaluate

__all__ = ["Prediction", "Predictor", "describe", "evaluate", "finetune"]
