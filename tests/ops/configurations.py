"""Random but valid configurations of every layer type, for the property and gradient tests."""

import math
import zlib
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

import jaxnn
from jaxnn.ops.ncnn import LAYER_TYPES
from jaxnn.ops.ncnn.activation import Pointwise
from tests.oracle import write_model

DRAWERS = {}


@dataclass
class Case:
    """Inputs are shapes, or arrays where the values matter. Parameters go by their names."""

    inputs: list
    params: dict = field(default_factory=dict)
    outputs: int = 1


class Draw:
    def __init__(self, kind, seed):
        self.kind, self.declared = kind, LAYER_TYPES[kind].declared()
        self.rng = np.random.default_rng([zlib.crc32(kind.encode()), seed])

    def int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def real(self, low=0.1, high=1.0):
        return float(np.float32(self.rng.uniform(low, high)))

    def pick(self, *options):
        return options[self.int(0, len(options) - 1)]

    def flag(self):
        return self.int(0, 1)

    def shape(self, *ranks, low=1):
        rank = self.pick(*ranks or (1, 2, 3, 4))
        return (self.pick(max(low, 3), 4, 8), *(self.int(low, 6) for _ in range(rank - 1)))

    def axis(self, shape):
        return self.int(-len(shape), len(shape) - 1)

    def axes(self, shape):
        return tuple(self.rng.permutation(len(shape))[: self.int(1, len(shape))].tolist())

    def free(self, *names):
        """Any values for enums, flags and floats, as their declarations allow."""
        drawn = {}
        for name in names:
            kind = self.declared[name].type
            is_enum = isinstance(kind, type(IntEnum))
            drawn[name] = (
                int(self.pick(*kind)) if is_enum else self.flag() if kind is bool else self.real()
            )
        return drawn

    def window(self, *prefixes, **most):
        """Sizes for each axis. Those of later axes are sometimes left to their defaults."""
        drawn, sizes = {}, {}
        for prefix in prefixes:
            for name in (f"{prefix}_{axis}" for axis in "whd"):
                if name in self.declared:
                    if name.endswith("w") or self.int(0, 3):
                        drawn[name] = self.int(1, most.get(prefix, 3))
                    sizes[name] = drawn.get(name, drawn[f"{prefix}_w"])
        return drawn, math.prod(n for name, n in sizes.items() if name.startswith("kernel"))

    def pads(self, most=2):
        names = [name for name in self.declared if name.startswith("pad_")]
        sides = [name for name in names if name not in ("pad_value", "pad_mode")]
        return {name: self.int(0, most) for name in sides if self.int(0, 3)}

    def activation(self):
        return self.free("activation_type") | {"activation_params": (self.real(0, 0.3), 0.6)}


def draws(*kinds):
    def register(function):
        DRAWERS.update(dict.fromkeys(kinds, function))
        return function

    return register


def build(kind, seed, folder):
    """A one-layer net with random weights, its saved file, and inputs for it."""
    draw = Draw(kind, seed)
    case = DRAWERS[kind](draw)
    pairs = []
    for name, value in case.params.items():
        id = draw.declared[name].id
        if isinstance(value, tuple):
            pairs.append(f"{-23300 - id}=" + ",".join(map(str, (len(value), *value))))
        else:
            pairs.append(f'{id}="{value}"' if isinstance(value, str) else f"{id}={value}")
    feeds = {
        f"in{i}": x if isinstance(x, np.ndarray) else draw.rng.standard_normal(x, np.float32)
        for i, x in enumerate(case.inputs)
    }
    blobs = [*feeds, *(f"out{i}" for i in range(case.outputs))]
    line = " ".join([kind, "op", str(len(feeds)), str(case.outputs), *blobs, *pairs])
    path = write_model(folder, *(f"Input {name} 0 1 {name}" for name in feeds), line)
    net = jaxnn.load(path, seed=seed)
    jaxnn.save(net, path)
    return net, path, feeds


@draws(*(name for name, layer in LAYER_TYPES.items() if issubclass(layer, Pointwise)))
def pointwise(d):
    return Case([d.shape()], d.free(*(n for n, p in d.declared.items() if p.type in (float, bool))))


def positive(d, shape, low=0.1, high=0.9):
    return np.float32(d.rng.uniform(low, high, shape))


@draws("Clip")
def clip(d):
    return Case([d.shape()], {"min": -d.real(), "max": d.real()})


@draws("Log", "Power")
def of_positive(d):
    return Case([positive(d, d.shape())], pointwise(d).params)


@draws("UnaryOp")
def unary(d):
    params = d.free("op_type")
    acosh = params["op_type"] == 25
    return Case([positive(d, d.shape()) + acosh], params)


@draws("BinaryOp")
def binary(d):
    params, shape = d.free("op_type", "with_scalar", "b"), d.shape()
    other = tuple(d.pick(1, n, n) for n in shape[: d.int(1, len(shape))])
    shapes = [shape] if params["with_scalar"] else d.pick([shape, other], [other, shape])
    return Case([positive(d, each, high=2) for each in shapes], params)


@draws("Eltwise")
def eltwise(d):
    count = d.int(2, 4)
    coeffs = d.pick({}, {"coeffs": tuple(d.real() for _ in range(count))})
    return Case([d.shape()] * count, d.free("op_type") | coeffs)


@draws(*(name for name in LAYER_TYPES if "onvolution" in name))
def convolution(d):
    rank = LAYER_TYPES[d.kind].rank
    params, cells = d.window("kernel", "stride", "dilation", dilation=2)
    groups = d.pick(1, 2, 4) if "group" in d.declared else 1
    inputs, outputs = groups * d.pick(1, 1, 3, 4), groups * d.pick(1, 1, 2, 4)
    size = tuple(d.int(5, 8) for _ in range(rank))
    params |= d.activation() | d.free("bias_term") | ({"group": groups} if groups > 1 else {})
    params |= {"num_output": outputs, "weight_data_size": inputs * outputs // groups * cells}
    same = {"pad_left": d.pick(-233, -234)}
    if transposed := d.kind.startswith("De"):
        params |= d.pick(d.pads(1), same | {"output_w": 4}) | {"output_pad_right": d.flag()}
    else:
        # A stride beyond the window would make ncnn's SAME padding negative.
        fits = min(params.get(f"kernel_{a}", 3) for a in "whd") > 1
        params |= (d.pick(d.pads(), same) if fits else d.pads()) | d.free("pad_value")
    if "dynamic_weight" not in d.declared or d.int(0, 3):
        return Case([(inputs, *size)], params)
    window = [params.get(f"kernel_{axis}", params["kernel_w"]) for axis in "hw"[-rank:]]
    first = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
    dynamic = [(*first, *window)] + [(outputs,)] * params["bias_term"]
    return Case([(inputs, *size), *dynamic], params | {"dynamic_weight": 1})


@draws("DeformableConv2D")
def deformable(d):
    kernel, stride, pad, size = d.int(1, 3), d.int(1, 2), d.int(0, 1), d.int(4, 7)
    out = (size + 2 * pad - kernel) // stride + 1
    params = {"kernel_w": kernel, "stride_w": stride, "pad_left": pad, "num_output": 4}
    params |= {"weight_data_size": 12 * kernel**2} | d.free("bias_term") | d.activation()
    fields = [(n * kernel**2, out, out) for n in (2, 1)[: d.int(1, 2)]]
    return Case([(3, size, size), *fields], params)


@draws("Unfold")
def unfold(d):
    params, _ = d.window("kernel", "stride", "dilation", dilation=2)
    return Case([d.shape(3, low=5)], params | d.pads() | d.free("pad_value"))


@draws("Fold")
def fold(d):
    kernel, stride, pad, size = d.int(1, 3), d.int(1, 2), d.int(0, 1), d.int(4, 7)
    windows = ((size + 2 * pad - kernel) // stride + 1) ** 2
    params = {"kernel_w": kernel, "stride_w": stride, "pad_left": pad, "output_w": size}
    return Case([(3 * kernel**2, windows)], params)


@draws("Pooling1D", "Pooling", "Pooling3D")
def pooling(d):
    params, _ = d.window("stride", "out", stride=2)
    params |= {"kernel_w": 3} | d.free("pooling_type", "pad_mode", "avgpool_count_include_pad")
    params |= d.pads(1) if params["pad_mode"] < 2 else {}
    params |= d.pick({}, {}, {}, {"global_pooling": 1}, {"adaptive_pooling": 1})
    return Case([d.shape(LAYER_TYPES[d.kind].rank + 1, low=4)], params)


@draws("StatisticsPooling", "MVN", "LRN", "SPP")
def image_with_any_parameters(d):
    params = d.free(*(name for name, p in d.declared.items() if p.type is not int))
    return Case(
        [d.shape(3, low=2)], params | {n: 2 for n, p in d.declared.items() if p.type is int}
    )


@draws("BatchNorm", "Bias", "PReLU", "Scale", "InstanceNorm", "GroupNorm", "Normalize")
def per_channel(d):
    any_rank = d.kind in ("BatchNorm", "PReLU", "Scale", "GroupNorm")
    shape = d.shape(low=4) if any_rank else d.shape(3, 4, low=2)
    params = d.free(*(name for name, p in d.declared.items() if p.type is not int))
    params |= {name: shape[0] for name, p in d.declared.items() if p.type is int}
    if d.kind == "Scale" and d.flag():
        return Case([shape, shape[:1]], {"scale_data_size": -233})
    return Case([shape], params | ({"group": d.pick(1, 2)} if d.kind == "GroupNorm" else {}))


@draws("LayerNorm", "RMSNorm")
def last_axes(d):
    shape = d.shape(low=2)
    size = math.prod(shape[d.int(len(shape) > 1, len(shape) - 1) :])
    return Case([shape], {"affine_size": size} | d.free("eps", "affine"))


@draws("InnerProduct")
def inner_product(d):
    shape, outputs = d.shape(), d.int(1, 8)
    inputs = shape[1] if len(shape) == 2 else math.prod(shape)
    params = {"num_output": outputs, "weight_data_size": inputs * outputs}
    return Case([shape], params | d.free("bias_term") | d.activation())


@draws("Embed")
def embed(d):
    params = {"num_output": 3, "input_dim": 7, "weight_data_size": 21} | d.free("bias_term")
    return Case([np.int32(d.rng.integers(-1, 9, d.int(1, 5)))], params)


@draws("Gemm")
def gemm(d):
    m, n, k = d.int(2, 5), d.int(2, 5), d.int(1, 9)
    p = d.free(*(name for name, p in d.declared.items() if p.type is not int))
    c = d.pick((1,), (m,), (m, 1), (m, n), (n,), (1, n))
    shapes = {"A": (m, k)[:: 1 - 2 * p["transA"]], "B": (k, n)[:: 1 - 2 * p["transB"]], "C": c}
    inputs = [shape for name, shape in shapes.items() if not p[f"constant{name}"]]
    return Case(inputs, p | {"constantM": m, "constantN": n, "constantK": k})


@draws("MatMul")
def matmul(d):
    params, k = d.free("transB"), d.int(2, 5)
    a = d.pick((k,), (3, k), (2, 3, k), (1, 3, k), (4, 2, 3, k))
    matrix = (5, k) if params["transB"] else (k, 5)
    return Case([a, d.pick((k,), matrix, (2, *matrix), (4, 1, *matrix))], params)


@draws("Einsum")
def einsum(d):
    equation = d.pick(
        "ii", "ij->i", "ji->ij", "ik,kj->ij", "ijl,ilk->ijk", "i,j->ij", "ik,jkl,il->ij"
    )
    size = {letter: d.int(2, 4) for letter in "ijkl"}
    shapes = [tuple(map(size.get, term)) for term in equation.split("->")[0].split(",")]
    return Case(shapes, {"equation_codes": tuple(equation.encode())})


@draws("RNN", "GRU", "LSTM")
def recurrent(d):
    params, size, features = d.free("direction"), d.int(2, 5), d.int(1, 5)
    directions, sizes = 1 + (params["direction"] == 2), [size]
    if d.kind == "LSTM":
        sizes.append(d.pick(size, 6))
        params["hidden_size"] = sizes[1]
    count = directions * LAYER_TYPES[d.kind].gates * sizes[-1] * features
    states = d.pick([], [(directions, n) for n in sizes])
    params |= {"num_output": size, "weight_data_size": count}
    return Case([(d.int(1, 4), features), *states], params, 1 + len(states))


@draws("MultiHeadAttention")
def multi_head(d):
    heads, count = d.int(1, 3), d.int(1, 3)
    shapes = [(3, 6), (5, 4), (5, 7)][:count]
    k, v = (*shapes, shapes[-1], shapes[-1])[1:3]
    params = {"embed_dim": 4 * heads, "num_heads": heads, "weight_data_size": 24 * heads}
    params |= {"kdim": k[1], "vdim": v[1]} | d.free("attn_mask", *["scale"] * d.flag())
    return Case(shapes + [d.pick((3, k[0]), (heads, 3, k[0]))] * params["attn_mask"], params)


@draws("SDPA")
def sdpa(d):
    groups, params = d.int(1, 2), d.free("attn_mask", *["scale"] * d.flag())
    heads = groups * d.int(1, 3)
    mask = [d.pick((3, 5), (heads, 3, 5))] * params["attn_mask"]
    return Case([(heads, 3, 4), (groups, 5, 4), (groups, 5, 6), *mask], params)


@draws("RotaryEmbed")
def rotary(d):
    length, half = d.int(1, 4), d.int(1, 5)
    return Case([(2, length, 2 * half), (length, half), (length, half)], d.free("interleaved"))


@draws("Reshape")
def reshape(d):
    shape = d.shape(3)
    options = [{"w": -1}, {"w": 0, "h": -1}, {"w": -1, "h": 1, "c": 0}]
    options += [{"w": 1, "h": 0, "d": -1, "c": shape[0]}]
    options += [{"shape_expr": e} for e in ("*(0w,0h),0c", "0h,-1,//(*(0w,2),2)", "-1,max(1,0c)")]
    return Case([shape], d.pick(*options))


@draws("Flatten", "DeepCopy", "Noop", "Packing")
def any_blob(d):
    return Case([d.shape()])


@draws("Split")
def split(d):
    return Case([d.shape()], outputs=d.int(1, 3))


@draws("Cast")
def cast(d):
    return Case([d.shape()], {"type_from": 1, "type_to": 1})


@draws("MemoryData")
def memory(d):
    shape = d.shape()
    return Case([], dict(zip(["w", "hw", "chw", "cdhw"][len(shape) - 1], shape)))


@draws("Squeeze")
def squeeze(d):
    shape = tuple(d.pick(1, 3) for _ in d.shape())
    flags = d.free("squeeze_w", "squeeze_h", "squeeze_d", "squeeze_c")
    return Case([shape], d.pick(flags, {"axes": d.axes(shape)}))


@draws("ExpandDims")
def expand(d):
    shape = d.shape(1, 2)
    return Case([shape], {"axes": d.pick((0,), (-1,), (1,), (0, 2), (1, -1))})


@draws("Permute")
def permute(d):
    shape = d.shape()
    return Case([shape], {"order_type": d.int(0, math.factorial(len(shape)) - 1)})


@draws("Flip")
def flip(d):
    shape = d.shape()
    return Case([shape], {"axes": d.axes(shape)})


@draws("Tile")
def tile(d):
    shape = d.shape()
    repeats = {"repeats": tuple(d.int(1, 2) for _ in d.shape())}
    return Case([shape], d.pick(repeats, {"axis": d.int(0, len(shape) - 1), "tiles": 2}))


@draws("Diag")
def diag(d):
    return Case([d.shape(1, 2, low=3)], {"diagonal": d.int(-2, 2)})


@draws("ShuffleChannel")
def shuffle(d):
    return Case([(12, *d.shape(2, 3))], {"group": d.pick(2, 3, 4)} | d.free("reverse"))


@draws("PixelShuffle", "Reorg")
def blocks(d):
    factor, (name, _) = d.int(1, 3), d.declared
    return Case([(2 * factor**2, d.int(3, 7), 6)], {name: factor, "mode": d.flag()})


@draws("Softmax", "CumulativeSum", "GLU")
def along_an_axis(d):
    shape = tuple(2 * n for n in d.shape(1, 2, 3))
    return Case([shape], {"axis": d.axis(shape)} | ({"fixbug0": 1} if d.kind == "Softmax" else {}))


@draws("Concat")
def concat(d):
    shape = d.shape()
    axis = d.axis(shape)
    index = axis % len(shape)
    shapes = [(*shape[:index], d.int(1, 4), *shape[index + 1 :]) for _ in range(d.int(1, 3))]
    return Case(shapes, {"axis": axis})


@draws("Slice")
def slice_(d):
    shape = d.shape(low=4)
    axis = d.axis(shape)
    # They cover the axis: otherwise ncnn's x86 kernel disagrees with its own reference layer.
    options = {"slices": (1, -233, -233)}, {"slices": (2, 1, shape[axis] - 3)}, {"indices": (1, -1)}
    return Case([shape], d.pick(*options) | {"axis": axis}, outputs=3)


@draws("Crop")
def crop(d):
    shape = d.shape(low=4)
    axes, names = d.axes(shape), ["w", "hw", "chw", "cdhw"][len(shape) - 1]
    offsets = {f"{axis}offset": d.flag() for axis in names}
    sizes = {f"out{axis}": d.pick(-233, 2) for axis in names} | {"woffset2": d.flag()}
    starts, ends = (tuple(d.pick(*o) for _ in axes) for o in [(0, 1, -4), (-233, -1, 3, 99)])
    ranges = {"starts": starts, "ends": ends, "axes": axes}
    formulas = {"starts_expr": "-(0w,3)", "ends_expr": "ceil(*(0w,0.8))", "axes_expr": "-1"}
    if not d.int(0, 3):
        return Case([shape, tuple(n - 1 for n in shape)], offsets)
    return Case([shape], d.pick(offsets | sizes, ranges, formulas))


@draws("CopyTo")
def copy_to(d):
    shape = d.shape(low=4)
    starts = {"starts": (d.pick(1, -2),), "axes": (d.axis(shape),)}
    offsets = {f"{axis}offset": d.int(0, 2) for axis in "whdc"}
    return Case([shape, tuple(d.int(1, 2) for _ in shape)], d.pick(starts, offsets))


@draws("Padding")
def padding(d):
    shape = d.shape(low=3)
    params = {side: d.int(0, 2) for side in ("top", "bottom", "left", "right")}
    if len(shape) > 2:
        depth = {"front": d.int(0, 2), "behind": d.int(0, 2)}
        params |= d.pick(depth, {"per_channel_pad_data_size": shape[0]})
    return Case([shape], params | d.free("type", "value"))


@draws("Interp")
def interp(d):
    shape, params = d.shape(1, 2, 3, 3, 3, low=2), d.free("resize_type", "align_corner")
    if not d.int(0, 3):
        return Case([shape, (2, d.int(1, 9), d.int(1, 9))], params | {"dynamic_target_size": 1})
    scales = {"height_scale": d.real(1, 2.5), "width_scale": d.pick(1.5, 2.0, d.real(1, 2))}
    size = {"output_height": d.int(1, 9), "output_width": d.int(1, 9)}
    formula = {"size_expr": "+(0w,3),*(0h,2)"} if len(shape) > 1 else size
    return Case([shape], params | d.pick(scales, size, formula))


@draws("GridSample")
def grid_sample(d):
    shape, params = d.shape(3, 4, low=2), d.free(*d.declared)
    size = (2, 3, 4)[4 - len(shape) :]
    if len(size) == 3:
        params["sample_type"] = d.int(1, 2)  # ncnn has no tricubic sampling.
    grid = (len(size), *size) if params["permute_fusion"] else (*size, len(size))
    return Case([shape, positive(d, grid, -1.3, 1.3)], params)


@draws("Reduction")
def reduction(d):
    shape, params = d.shape(), d.free("operation", "coeff", "keepdims")
    params |= {"reduce_all": int(not d.int(0, 3)), "axes": d.axes(shape), "fixbug0": 1}
    return Case([positive(d, shape, 0.7, 1.4)], params)


@draws("ArgMax")
def arg_max(d):
    return Case([d.shape()], d.free("out_max_val") | {"topk": d.int(1, 3)})


@draws("Spectrogram", "InverseSpectrogram")
def spectrogram(d):
    size = d.int(8, 13)
    params = d.free(*(name for name, p in d.declared.items() if p.type is not int))
    params |= {"n_fft": size, "winlen": d.int(6, size)} | d.pick({}, {"hoplen": 3})
    if d.kind == "Spectrogram":
        return Case([(d.int(20, 30),)], params)
    return Case([(d.pick(size, size // 2 + 1), d.int(3, 5), 2)], params)


@draws("PriorBox")
def prior_box(d):
    params = d.free(
        "flip", "clip", "offset", "variance_w", "step_mmdetection", "center_mmdetection"
    )
    params |= {"image_width": -233, "image_height": -233, "aspect_ratios": (1.0, 2.0, 0.4)}
    if d.flag():
        return Case([d.shape(3)], params | {"min_sizes": (0.2, 0.5)})
    sizes = {"min_sizes": (8.0, 20.0)} | d.pick({}, {"max_sizes": (20.0, 31.0)})
    return Case([d.shape(3), (3, 50, 41)], params | sizes | d.pick({}, {"step_width": 7.0}))


def some_boxes(d, count, extent=1.0):
    corners = positive(d, (count, 2), 0, 0.6)
    return np.hstack([corners, corners + positive(d, (count, 2), 0.1, 0.35)]) * np.float32(extent)


@draws("DetectionOutput")
def detection_output(d):
    scores, boxes = np.float32(d.rng.dirichlet([0.5] * 4, 40)), some_boxes(d, 40)
    params = {"nms_top_k": d.pick(5, 50), "keep_top_k": d.pick(7, 200), "num_class": 4}
    params |= {"nms_threshold": d.real(0.1, 0.5), "confidence_threshold": d.real(0.1, 0.5)}
    if d.flag():
        return Case([(160,), scores.T.copy(), boxes], params | {"num_class": -233})
    priors = np.stack([boxes.ravel(), positive(d, 160, 0.1, 0.2)])
    return Case([(160,), scores.ravel(), priors], params)


@draws("YoloDetectionOutput", "Yolov3DetectionOutput")
def yolo(d):
    params = {"num_class": 3, "num_box": 2, "confidence_threshold": 0.3} | d.free("nms_threshold")
    if d.kind == "YoloDetectionOutput":
        return Case([(16, 4, 5)], params | {"biases": (1.0, 2.0, 2.5, 1.5)})
    params |= {"biases": (9.0, 20.0, 30.0, 15.0, 50.0, 60.0), "anchors_scale": (32.0, 16.8)}
    return Case([(16, 2, 3), (16, 4, 6)], params | {"mask": (1.0, 2.0, 0.0, 1.0)})


@draws("Proposal")
def proposal(d):
    params = {"base_size": 4, "pre_nms_topN": d.pick(0, 30), "after_nms_topN": d.pick(5, 200)}
    inputs = [
        positive(d, (18, 3, 4)),
        positive(d, (36, 3, 4), -0.5, 0.5),
        np.float32([90, 99, 1.5]),
    ]
    return Case(inputs, params | d.free("nms_thresh"), outputs=2)


@draws("ROIPooling", "ROIAlign", "PSROIPooling")
def region(d):
    params = {"pooled_width": 2, "pooled_height": 4, "spatial_scale": 0.5}
    if d.kind == "ROIAlign":
        params |= d.free("aligned", "version") | {"sampling_ratio": d.int(0, 2)}
    if d.kind == "ROIPooling":
        # The wheel divides approximately, and so moves a bin edge that lies on a cell's border.
        # Odd lengths that end with the image have no such edge.
        return Case(
            [(3, 12, 13), np.float32([4 * d.int(0, 5), 4 * d.int(0, 4) + 2, 24, 22])], params
        )
    params |= {"output_dim": 2} if d.kind == "PSROIPooling" else {}
    return Case([(16, 12, 13), some_boxes(d, 1, 22)[0] + 1], params)
