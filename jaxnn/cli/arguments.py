"""What each command takes. This imports no JAX, so help and mistakes are answered at once."""

from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxnn.errors import Error, require
from jaxnn.shrinking.limits import Limits

# A test holds these to the library's, which cannot be imported without JAX.
TASKS = "arrays, classify, detect, pose, segment, obb, embed, semantic, text, image"
DECODERS = (
    "blazeface, blazepalm, blazepose, db, fastestdet, landmarks, movenet, nanodet, nanodet-plus, "
    "posenet, retinaface, scrfd, ssd, ultraface, yolo-end-to-end, yolo-fastest-v2, yolov5, "
    "yolov5-face, yolov8, yolox, yunet"
)
FRONT_ENDS = "mlperf, arm, micro_speech, micro_wake_word, yamnet, vggish"
STEPS, TOLERANCE = 600, 1e-4

Split = StrEnum("Split", ["train", "val", "test"])
Storage = StrEnum("Storage", ["fp32", "fp16", "bf16"])
Method = StrEnum("Method", ["auto", "minmax", "percentile", "kl"])
Scheme = StrEnum("Scheme", ["int8", "int4", "dynamic", "weights"])
IoType = StrEnum("IoType", ["float32", "int8", "uint8"])

_describing = partial(typer.Option, rich_help_panel="What the model's file may not say")
_limit = partial(typer.Option, rich_help_panel="The budget")

Model = Annotated[Path, typer.Argument(help="A model file, or a folder that holds one.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")]
Size = Annotated[
    str | None,
    _describing(help="The input size, as 224 or WIDTHxHEIGHT, where the model declares none."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(help="Instead of --size, a whole shape such as 8,1024. One for each input."),
]
Val = Annotated[Path | None, typer.Option(help="A dataset to validate on, instead of a split.")]
Signature = Annotated[
    str | None, typer.Option(help="A TFLite file's entry point, instead of its first.")
]


@dataclass(kw_only=True)
class Fed:
    """How a photo or a recording becomes an input."""

    size: Size = None
    mean: Annotated[
        str | None, _describing(help="Subtracted from pixels of 0 to 255: one number, or a,b,c.")
    ] = None
    norm: Annotated[str | None, _describing(help="Then multiplies them: 1/255, say, or a,b,c.")] = (
        None
    )
    bgr: Annotated[bool, _describing("--bgr", help="The model takes blue first.")] = False
    sample_rate: Annotated[
        int | None, _describing(help="In Hz, for a model of waveforms that does not state it.")
    ] = None
    front_end: Annotated[
        str | None, _describing(help=f"For a model of MFCCs or log-mel bands: {FRONT_ENDS}.")
    ] = None

    def __post_init__(self) -> None:
        self.description()  # A mistake in it is found before JAX is imported.

    def description(self) -> dict[str, Any]:
        """The arguments for `describe`, with the labels as a file."""
        return {
            "mean": _numbers("--mean", self.mean),
            "norm": _numbers("--norm", self.norm),
            "order": "bgr" if self.bgr else None,
            "sample_rate": self.sample_rate,
            "front_end": self.front_end,
        }


@dataclass(kw_only=True)
class Described(Fed):
    """Also what the outputs mean."""

    task: Annotated[
        str | None, _describing(help=f"What the outputs mean: {TASKS}; or a decoder: {DECODERS}.")
    ] = None
    labels: Annotated[Path | None, _describing(help="A text file with a class on each line.")] = (
        None
    )
    anchors: Annotated[
        str | None,
        _describing(help="For a raw YOLOv5: WIDTH,HEIGHT,... from the finest stride on."),
    ] = None

    def description(self) -> dict[str, Any]:
        anchors = _numbers("--anchors", self.anchors, by_channel=False)
        return super().description() | {
            "task": self.task,
            "labels": self.labels,
            "anchors": anchors,
        }


@dataclass(kw_only=True)
class Training(Described):
    output: Output
    val: Val = None
    rate: Annotated[float | None, typer.Option(min=0, help="The relative size of a step.")] = None
    batch_size: Annotated[int | None, typer.Option(min=1)] = None
    mirror: Annotated[
        bool | None,
        typer.Option(help="Mirror photos at random. By default, only where that changes no class."),
    ] = None
    seed: Annotated[int, typer.Option(min=0)] = 0


@dataclass(kw_only=True)
class Demo:
    """Run a small embedded model, watch it fail on new data, fine-tune it and save it."""


@dataclass(kw_only=True)
class Inspect:
    """List a model's layers with their shapes, parameters, storage and FLOPs. Needs no weights."""

    model: Model
    size: Size = None
    shape: Shapes = None
    signature: Signature = None
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False


@dataclass(kw_only=True)
class Run(Described):
    """Run a model: show its top classes, draw what it finds, or save its output image."""

    model: Model
    inputs: Annotated[
        list[Path],
        typer.Argument(
            help="Photos, videos, sounds, folders, .npy arrays, or .npz files by input."
        ),
    ]
    signature: Signature = None
    top: Annotated[int, typer.Option(min=1, help="How many classes to show.")] = 5
    threshold: Annotated[float | None, typer.Option(help="The lowest score of a box.")] = None
    recognizer: Annotated[
        Path | None,
        typer.Option(help="A model that reads the text in each box. --labels is its dictionary."),
    ] = None
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for what is saved.")
    ] = Path("jaxnn-output")
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, for scripts.")] = False


@dataclass(kw_only=True)
class Eval(Described):
    """Measure models side by side, and show where they are wrong."""

    paths: Annotated[
        list[Path],
        typer.Argument(metavar="MODEL... DATA", help="One or more models, and then a dataset."),
    ]
    split: Annotated[Split, typer.Option(help="Which, if the dataset has splits.")] = Split["val"]
    runtime: Annotated[
        bool, typer.Option("--runtime", help="Run each model in its own runtime.")
    ] = False
    rank: Annotated[
        bool,
        typer.Option("--rank-preprocessing", help="Try the usual means, norms and channel orders."),
    ] = False
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, for scripts.")] = False
    report: Annotated[
        str | None,
        typer.Option(metavar="FILE.html", help="Write a page on where the models are wrong."),
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.paths[1:], "give a model and then a dataset, as in `jaxnn eval MODEL DATA`")
        require(
            self.report is None or not self.rank,
            "--report is for one way to feed a model: drop --rank-preprocessing",
        )

    @property
    def model(self) -> Path:
        return self.paths[0]


@dataclass(kw_only=True)
class Verify(Fed):
    """Compare every blob with the model's own runtime, and name the first that differs."""

    model: Model
    input: Annotated[
        Path | None,
        typer.Argument(help="A photo, a .wav, a .npy, or a .npz by input. Else random."),
    ] = None
    against: Annotated[
        Path | None,
        typer.Option(help="Another model, or a .npz of activations, in place of the runtime."),
    ] = None
    fp16: Annotated[
        bool, typer.Option("--fp16", help="Find what overflows or loses most in half precision.")
    ] = False
    tolerance: Annotated[
        float, typer.Option(min=0, help="As a fraction of a blob's largest magnitude.")
    ] = TOLERANCE
    signature: Signature = None
    seed: Annotated[int, typer.Option(min=0, help="For the random input.")] = 0
    every_blob: Annotated[bool, typer.Option("--all", help="List every blob.")] = False


@dataclass(kw_only=True)
class Convert(Described):
    """Convert a model between ncnn, TFLite and ONNX, or change how it is stored."""

    model: Model
    output: Annotated[
        Path,
        typer.Argument(help="Ends in .param, .param.bin, .tflite, .onnx or .cc."),
    ]
    storage: Annotated[Storage | None, typer.Option(help="The type of the stored kernels.")] = None
    end: Annotated[
        list[str] | None, typer.Option(help="A blob to end at instead. It can be repeated.")
    ] = None
    size: Annotated[
        str | None, typer.Option(help="The input size to declare, as 224 or WIDTHxHEIGHT.")
    ] = None
    shape: Shapes = None
    bake: Annotated[
        bool,
        typer.Option(
            "--bake",
            help="Put the preprocessing into the file, so that it takes RGB pixels from 0 to 255.",
        ),
    ] = False
    optimize: Annotated[
        bool, typer.Option("--optimize", help="Fold, fuse and remove layers, for the same results.")
    ] = False
    headers: Annotated[
        bool, typer.Option("--headers", help="Also write C++ source, for ncnn or for TFLite Micro.")
    ] = False


@dataclass(kw_only=True)
class Finetune(Training):
    """Train a model on your own data. If it is stopped, the same command resumes it."""

    model: Model
    data: Annotated[
        Path,
        typer.Argument(
            help="Class folders of photos or recordings; a data.yaml, Pascal VOC or COCO's JSON; "
            "images/ with masks/; or photos, for an upscaler."
        ),
    ]
    in_float: Annotated[bool, typer.Option("--float", help="Dequantise the model first.")] = False
    epochs: Annotated[
        int | None,
        typer.Option(min=1, help="By default 5 for a classifier, and 10 or 20 for a detector."),
    ] = None
    freeze: Annotated[
        list[str] | None,
        typer.Option(help="A pattern of layer names, or before:BLOB. It can be repeated."),
    ] = None
    bf16: Annotated[bool, typer.Option("--bf16", help="Compute in bfloat16.")] = False


@dataclass(kw_only=True)
class Prune(Training):
    """Remove channels from a model, and win its accuracy back. The same command resumes it."""

    model: Model
    data: Annotated[
        Path,
        typer.Argument(
            help="A dataset with the model's classes, any photos or sounds, or .npy or .npz inputs."
        ),
    ]
    flops: Annotated[float, typer.Option(help="The share of the FLOPs to keep.")] = 0.5
    epochs: Annotated[
        int | None, typer.Option(min=1, help="By default, as in finetune, or else 600 steps.")
    ] = None


@dataclass(kw_only=True)
class Quantize(Described):
    """Make an int8 or int4 model, and list the layers that lose most."""

    model: Model
    output: Output
    images: Annotated[
        list[Path] | None,
        typer.Argument(
            help="A dataset, photos or recordings like those in use, or .npy or .npz inputs."
        ),
    ] = None
    method: Annotated[Method, typer.Option(help="How much of each range to cover.")] = Method[
        "auto"
    ]
    scheme: Annotated[
        Scheme,
        typer.Option(help="All in int8, kernels of four bits, dynamic range, or only the weights."),
    ] = Scheme["int8"]
    io_type: Annotated[
        IoType, typer.Option(help="For TFLite: the type of the inputs and outputs.")
    ] = IoType["float32"]
    keep_float: Annotated[
        list[str] | None, typer.Option(help="A pattern of layer names. It can be repeated.")
    ] = None
    distill: Annotated[
        bool, typer.Option("--distill", help="Then tune it toward the float model's outputs.")
    ] = False
    steps: Annotated[int, typer.Option(min=1, help="How long --distill trains.")] = STEPS
    table: Annotated[
        Path | None, typer.Option(help="A table of ncnn2table's, to use instead of calibrating.")
    ] = None
    save_table: Annotated[Path | None, typer.Option(help="Also write the scales here.")] = None
    val: Val = None


@dataclass(kw_only=True)
class Shrink(Described):
    """Find the best file within a budget, by all other methods. The same command resumes it."""

    model: Model
    data: Annotated[
        Path,
        typer.Argument(
            help="A dataset with the model's classes, any photos or sounds, or .npy or .npz inputs."
        ),
    ]
    output: Output
    max_bytes: Annotated[str | None, _limit(help="The file's size, such as 300K or 0.3M.")] = None
    max_ms: Annotated[
        float | None, _limit(help="The time for one input, in the runtime on this machine.")
    ] = None
    max_ram: Annotated[
        str | None, _limit(help="TFLite Micro's arena, or else the peak of live blobs.")
    ] = None
    max_drop: Annotated[
        float | None, _limit(help="The points of the metric to lose: 1 is 1%, 0.01 mAP50 or 1 dB.")
    ] = None
    minutes: Annotated[float | None, typer.Option(help="Stop searching after so long.")] = None
    keep_size: Annotated[bool, typer.Option("--keep-size", help="Try no smaller input.")] = False
    io_type: Annotated[
        IoType | None, typer.Option(help="For TFLite. By default, that of the model's input.")
    ] = None
    epochs: Annotated[int | None, typer.Option(min=1, help="Of each training.")] = None
    val: Val = None
    seed: Annotated[int, typer.Option(min=0)] = 0
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list, for scripts.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        Limits.of(self.max_bytes, self.max_ms, self.max_ram, self.max_drop)


@dataclass(kw_only=True)
class Bench:
    """Measure a model's latency, throughput and compile time, beside its runtime if installed."""

    model: Model
    size: Size = None
    shape: Shapes = None
    batch_size: Annotated[int, typer.Option(min=1, help="For the throughput.")] = 16
    bf16: Annotated[bool, typer.Option("--bf16", help="Compute in bfloat16.")] = False
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="For a .param that has no .bin.")
    ] = False


COMMANDS = Demo, Inspect, Run, Eval, Verify, Convert, Finetune, Prune, Quantize, Shrink, Bench
"""Each is carried out by the function of its name, in the file of that name."""


def is_long(args: object) -> bool:
    """Whether a command usually takes more than a few seconds."""
    if isinstance(args, Run):
        return len(args.inputs) > 1 or args.inputs[0].is_dir()
    return not isinstance(args, Inspect)


def _numbers(flag: str, text: str | None, *, by_channel: bool = True) -> list[float] | None:
    if not text:
        return None
    with suppress(ValueError, ZeroDivisionError):
        parts = (item.partition("/") for item in text.split(","))
        numbers = [float(top) / float(bottom or 1) for top, _, bottom in parts]
        if not by_channel or len(numbers) in (1, 3):
            return numbers
    count = "one number or three" if by_channel else "numbers"
    raise Error(f"{flag} must be {count}, like 0.5 or 1/255 or 1,2,3, not {text!r}")
