"""Known traps in porting and fine-tuning, where random cases elsewhere meet them only by chance."""

import itertools
import zipfile

import numpy as np
import pytest
from PIL import Image

import jaxnn
from tests.litert import Model, T, assert_same_outputs, const, packed, run_litert
from tests.loaders.tflite_models import classifier, with_labels
from tests.oracle import assert_close, normal, run_ncnn, write_model

pytestmark = pytest.mark.usefixtures("_quick_compiles")


def as_in_ncnn(folder, layers, *inputs):
    """Gives each layer the same inputs, and compares each result with ncnn's."""
    feeds = {f"x{i}_{n}": x for n in range(len(layers)) for i, x in enumerate(inputs)}
    lines = [f"Input {name} 0 1 {name}" for name in feeds]
    for n, (kind, params) in enumerate(layer.split(" ", 1) for layer in layers):
        blobs = " ".join(f"x{i}_{n}" for i in range(len(inputs)))
        lines.append(f"{kind} y{n} {len(inputs)} 1 {blobs} y{n} {params}")
    jaxnn.save(net := jaxnn.load(path := write_model(folder, *lines), seed=0), path)
    results = list(net(feeds).values())
    for ours, theirs in zip(results, run_ncnn(path, feeds, net.outputs), strict=True):
        assert_close(ours, theirs)
    return results


def as_in_litert(folder, model):
    path = model.write(folder / "a.tflite")
    y = jaxnn.load(path)(*model.feeds)
    assert_same_outputs(y, run_litert(path.read_bytes(), model.feeds))
    return y


def test_the_divisor_of_average_pooling_at_a_padded_edge_is_the_runtimes(tmp_path):
    modes = itertools.product(["5=0 3=1", "5=1 3=1", "5=2", "5=3"], (0, 1))
    layers = [f"Pooling 0=1 1=3 2=2 {mode} 6={counted}" for mode, counted in modes]
    as_in_ncnn(tmp_path, layers, normal(2, 6, 7))
    window = {"strideW": 2, "strideH": 2, "filterWidth": 3, "filterHeight": 3}
    ones = T(np.ones((1, 6, 7, 1), np.float32))
    model = Model().add("AVERAGE_POOL_2D", [ones], [T(normal(1))], "Pool2D", **window)
    assert_close(as_in_litert(tmp_path, model), np.ones((1, 3, 4, 1)))


def test_full_pooling_keeps_a_last_window_that_starts_in_the_padding(tmp_path):
    (y,) = as_in_ncnn(tmp_path, ["Pooling 0=0 1=2 2=2 3=1"], normal(2, 5, 5))
    assert y.shape == (2, 4, 4)  # PyTorch's ceil_mode gives 3 x 3.


def test_interp_enlarges_and_shrinks_as_ncnn_does(tmp_path):
    cases = itertools.product((1, 2, 3), (0, 1), ("3=4 4=5", "3=13 4=17"))
    as_in_ncnn(tmp_path, [f"Interp 0={m} 6={a} {size}" for m, a, size in cases], normal(2, 9, 12))


@pytest.mark.parametrize("mode", [{}, {"alignCorners": True}, {"halfPixelCenters": True}])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("RESIZE_BILINEAR", "ResizeBilinear"), ("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor")],
)
def test_resizing_enlarges_and_shrinks_as_litert_does(tmp_path, kind, options, mode):
    operands = [T(normal(1, 9, 6, 2)), const([4, 11])]
    as_in_litert(tmp_path, Model().add(kind, operands, [T(normal(1))], options, **mode))


def test_binary_op_aligns_the_outer_axes(tmp_path):
    a, b = normal(3, 3, 3), normal(3, 3, seed=1)
    assert_close(*as_in_ncnn(tmp_path, ["BinaryOp 0=1"], a, b), a - b[:, :, None])
    assert_close(*as_in_ncnn(tmp_path, ["BinaryOp 0=1"], a, b[0]), a - b[0, :, None, None])


def test_a_convolution_of_a_vector_is_an_inner_product(tmp_path):
    (y,) = as_in_ncnn(tmp_path, ["Convolution 0=3 1=1 5=1 6=15"], normal(5))
    assert y.shape == (3,)


def test_equal_scores_go_to_the_lower_index():
    boxes = np.float32([[5, 5, 6, 6], [0, 0, 1, 1], [0, 0, 1, 1], [8, 8, 9, 9]])
    indices, _ = jaxnn.nms(boxes, np.ones(4), iou_threshold=0.5, max_outputs=4)
    assert indices.tolist() == [0, 1, 3, -1]


def test_saving_keeps_the_zip_of_metadata(tmp_path):
    path, labels = tmp_path / "a.tflite", b"a\r\nb\r\nc\r\nd\r\ne"
    path.write_bytes(with_labels(packed(classifier("float32").model), labels))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("LICENSE", "terms")
    jaxnn.save(jaxnn.load(path), path)
    assert jaxnn.load(path).metadata["labels"] == tuple("abcde")
    with zipfile.ZipFile(path) as archive:
        assert [archive.read(name) for name in archive.namelist()] == [labels, b"terms"]


def test_the_defaults_train_folded_layers_and_report_the_metadatas_recipe(
    jaxnn_command, net, model, tmp_path
):
    # Folding leaves layers of very different sizes, as here, where their product stays the same.
    for name in ("weight", "bias"):
        net.weights["conv1"][name][...] /= 1000
    for variable in net.weights["norm"].values():
        variable[...] = np.ones(4) if variable[...].mean() > 0.5 else np.zeros(4)
    net.weights["123"]["weight"][...] *= 1000
    jaxnn.save(net, model)
    (tmp_path / "metadata.yaml").write_text("imgsz: [8, 8]\nnames: [a, b, c, d, e]")
    for color, index in itertools.product(["red", "green", "blue", "white", "black"], range(16)):
        (tmp_path / "data" / color).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), color).save(tmp_path / "data" / color / f"{index}.png")
    report = jaxnn_command("finetune", model, "data", "-o", "out/a.param", "--batch-size", 2).out
    assert "input: 8x8, RGB, (pixel - 0) * 0.00392157\n" in report
    assert "accuracy after: 100.0%" in report


def test_batch_norm_with_a_deviation_of_zero_agrees_with_ncnn(tmp_path):
    weights = np.float32([2, 1, 0, 3]).tobytes()  # The slope, mean, variance and bias.
    path = write_model(tmp_path, "Input x 0 1 x", "BatchNorm n 1 1 x y 0=1", weights=weights)
    x = normal(1, 2, 2)
    assert_close(jaxnn.load(path)(x), *run_ncnn(path, {"x": x}, ["y"]))
