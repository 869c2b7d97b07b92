"""What today's exporters write, against the runtimes."""

import json
import zipfile

import flatbuffers
import numpy as np
import pytest
from PIL import Image

import jaxnn
from jaxnn import image
from tests.litert import (
    Interpreter,
    Model,
    OpResolverType,
    T,
    assert_same_outputs,
    const,
    open_litert,
    packed,
    run_litert,
    schema,
    unpacked,
)
from tests.loaders.tflite_models import classifier
from tests.ops.tflite_cases import Draw, draw
from tests.oracle import assert_close, normal, run_ncnn, write_model
from tests.test_image import noise

pytestmark = pytest.mark.usefixtures("_quick_compiles")

UNIT = {"strideW": 1, "strideH": 1}
AS_IMAGE = "-o", "out", "--task", "image", "--norm", "1"


def out(*shape):
    return T(np.zeros(shape, np.float32))


def run_resized(path, x):
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.resize_tensor_input(0, x.shape, strict=True)
    interpreter.allocate_tensors()
    interpreter.set_tensor(0, x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(noise(6, 10)).save(tmp_path / "a.png")
    return noise(6, 10)


def test_an_operator_code_without_its_deprecated_field_is_read(tmp_path):
    x = T(np.float32([1, 2, 3]))
    model = Model().add("MUL", [x, x], [out(3)], "Mul")
    model.model.operatorCodes[0].deprecatedBuiltinCode = 0
    assert jaxnn.load(model.write(tmp_path / "a.tflite"))(x.values).tolist() == [1, 4, 9]


@pytest.mark.parametrize("load_type", [3, 4, 6, 8])
def test_stored_bytes_take_a_byte_each(tmp_path, load_type):
    data = np.int8([1, 0, -56, 4, 5, 6, 0, 0]).tobytes() + np.float32([7, 8]).tobytes()
    lines = f"MemoryData mask 0 1 mask 0=6 21={load_type}", "MemoryData next 0 1 next 0=2"
    net = jaxnn.load(path := write_model(tmp_path, *lines, weights=data))
    for ours, theirs in zip(net(), run_ncnn(path, {}, net.outputs), strict=True):
        assert_close(ours, theirs, 0)
    jaxnn.save(net, tmp_path / "saved.param")
    assert (tmp_path / "saved.bin").read_bytes() == data


def test_an_expression_that_pnnx_left_behind_is_an_unknown_layer(tmp_path):
    lines = "Input x 0 1 x", "ReLU r 1 1 x y", "pnnx.Expression pnnx_expr_3 1 1 y z"
    net = jaxnn.load(write_model(tmp_path, *lines))
    with pytest.raises(jaxnn.Error, match=r"'pnnx\.Expression': unknown layer type"):
        net(normal(3))
    assert net.cut("y")(-np.ones(3)).tolist() == [0, 0, 0]


def test_a_table_may_list_the_dfl_convolution(tmp_path):
    lines = "Input x 0 1 x 0=2 1=2 2=16", "Convolution dfl 1 1 x y 0=1 1=1 6=16"
    net = jaxnn.load(write_model(tmp_path, *lines, weights=np.float32([0, *range(16)]).tobytes()))
    (tmp_path / "a.table").write_text(f"dfl_param_0 {127 / 15}\ndfl 127\n")
    jaxnn.save(int8 := jaxnn.quantize(net, table=tmp_path / "a.table"), tmp_path / "a.param")
    x = abs(normal(16, 2, 2)) / 4
    assert "input_scale" in int8.weights["dfl"]
    assert_close(int8(x), *run_ncnn(tmp_path / "a.param", {"x": x}, ["y"]))


def channels_first(channels=3, height=6, width=10):
    """As litert-torch writes a convolution."""
    last, y = out(1, height, width, channels), out(1, height, width, channels)
    x, kernel = T(normal(1, channels, height, width)), normal(channels, 1, 1, channels) / 3
    model = Model().add("TRANSPOSE", [x, const([0, 2, 3, 1])], [last])
    weights = [T(kernel, stored=True), T(normal(channels), stored=True)]
    model.add("CONV_2D", [last, *weights], [y], "Conv2D", **UNIT)
    return model.add("TRANSPOSE", [y, const([0, 3, 1, 2])], [out(*x.values.shape)])


@pytest.mark.parametrize("shape", [(3, 6, 10), (3, 3, 3), (1, 6, 10), (5, 6, 3)])
def test_a_channels_first_model_keeps_its_order_in_ncnn(tmp_path, shape):
    model = channels_first(*shape)
    path = model.write(tmp_path / "a.tflite")
    jaxnn.save(net := jaxnn.load(path), tmp_path / "b.param")
    (x,), (expected,) = model.feeds, run_litert(path.read_bytes(), model.feeds)
    assert_close(*run_ncnn(tmp_path / "b.param", {"t0": x[0]}, net.outputs), expected[0])


def test_the_commands_feed_a_channels_first_model_so(jaxnn_command, tmp_path, photo):
    path = channels_first().write(tmp_path / "a.tflite")
    assert "10x6, RGB" in jaxnn_command("run", path, "a.png", *AS_IMAGE).err
    (expected,) = run_litert(path.read_bytes(), [photo.transpose(2, 0, 1)[None]])
    picture = image.load(tmp_path / "out" / "a.out.png")
    np.testing.assert_allclose(picture, expected[0].transpose(1, 2, 0).clip(0, 255), atol=0.51)
    assert not jaxnn_command("verify", path, "a.png").failed
    assert "1x3x8x12" in jaxnn_command("inspect", path, "--size", "12x8").out


def with_free_sizes(tmp_path, *, pooled=False):
    y = out(1, 1, 1, 3)
    weights = [T(normal(3, 3, 3, 3) / 9, stored=True), T(normal(3), stored=True)]
    model = Model().add("CONV_2D", [out(1, 1, 1, 3), *weights], [y], "Conv2D", padding=1, **UNIT)
    if pooled:
        window = {"filterWidth": 2, "filterHeight": 2, "strideW": 2, "strideH": 2}
        model.add("AVERAGE_POOL_2D", [y], [out(1, 1, 1, 3)], "Pool2D", **window)
    for tensor in model.graph.tensors:
        tensor.shapeSignature = None if tensor.buffer else [1, -1, -1, 3]
    return model.write(tmp_path / "a.tflite")


def test_a_free_size_is_the_photos_own_and_is_saved(jaxnn_command, tmp_path, photo):
    path, x = with_free_sizes(tmp_path), np.float32(photo[None])
    assert "each photo's size" in jaxnn_command("run", path, "a.png", *AS_IMAGE).err
    assert image.load(tmp_path / "out" / "a.out.png").shape == (4, 8, 3)
    assert "without a shape for t0" in jaxnn_command("inspect", path).out
    assert "as in --size 224" in jaxnn_command("verify", path).err
    assert not jaxnn_command("verify", path, "--size", "8").failed
    for name in ("b.tflite", "c.param"):
        assert not jaxnn_command("convert", path, name).failed
    expected = run_resized(path, x)
    assert_close(run_resized(tmp_path / "b.tflite", x), expected)
    (y,) = run_ncnn(tmp_path / "c.param", {"t0": x[0].transpose(2, 0, 1)}, ["t3"])
    assert_close(y.transpose(1, 2, 0), expected[0])
    assert jaxnn.load("c.param").input_shapes == (None,)


def test_a_conversion_that_depends_on_a_free_size_needs_one(jaxnn_command, tmp_path):
    path, x = with_free_sizes(tmp_path, pooled=True), normal(1, 7, 9, 3)
    assert "--size" in jaxnn_command("convert", path, "b.param").err
    assert "(3, 7, 9)" in jaxnn_command("convert", path, "b.param", "--size", "9x7").out
    (y,) = run_ncnn(tmp_path / "b.param", {"t0": x[0].transpose(2, 0, 1)}, ["t4"])
    assert_close(y.transpose(1, 2, 0), run_resized(path, x)[0])


def test_a_free_first_axis_need_not_be_a_batch(tmp_path):
    model = Model().add("CUMSUM", [out(1, 3), const(0)], [out(1, 3)], "Cumsum")
    model.graph.tensors[0].shapeSignature = [-1, 3]
    path, x = model.write(tmp_path / "a.tflite"), normal(5, 3)
    assert_close(jaxnn.load(path)(x), run_resized(path, x))
    assert jaxnn.verify(path, x).passed


def with_file(path, name, text):
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(name, text)
    return path


@pytest.mark.parametrize(
    ("name", "spell"), [("metadata.json", json.dumps), ("temp_meta.txt", repr)]
)
def test_ultralytics_metadata_is_read_and_follows_a_new_head(tmp_path, name, spell):
    about = {"task": "classify", "imgsz": [4, 4], "names": dict(enumerate("abcde")), "nms": False}
    path = with_file(classifier("float32").write(tmp_path / "a.tflite"), name, spell(about))
    net = jaxnn.load(path)
    assert net.metadata == {
        "labels": tuple("abcde"),
        "task": "classify",
        "input_size": (4, 4),
        "order": "rgb",
        "mean": (0,) * 3,
        "norm": (1 / 255,) * 3,
    }
    jaxnn.save(net.replace_head(2), path)
    assert jaxnn.load(path).metadata == net.metadata | {"labels": ("0", "1")}


def test_ultralytics_metadata_is_never_evaluated(tmp_path):
    text = f"{{'imgsz': [4, 4], 'names': [open({str(tmp_path / 'ran')!r}, 'w').name]}}"
    path = with_file(classifier("float32").write(tmp_path / "a.tflite"), "temp_meta.txt", text)
    assert jaxnn.load(path).metadata == {}
    assert not (tmp_path / "ran").exists()


def with_normalization(data, mean, std):
    builder = flatbuffers.Builder()

    def holding(place, child):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(child)
        children = builder.EndVector()
        builder.StartObject(place + 1)
        builder.PrependUOffsetTRelativeSlot(place, children, 0)
        return builder.EndObject()

    vectors = [builder.CreateNumpyVector(np.float32([x])) for x in (mean, std)]
    builder.StartObject(2)
    for place, vector in enumerate(vectors):
        builder.PrependUOffsetTRelativeSlot(place, vector, 0)
    options = builder.EndObject()
    builder.StartObject(2)
    builder.PrependUint8Slot(0, 1, 0)  # NormalizationOptions
    builder.PrependUOffsetTRelativeSlot(1, options, 0)
    builder.Finish(holding(3, holding(2, holding(4, builder.EndObject()))), b"M001")
    model = unpacked(data)
    model.metadata = [schema.MetadataT("TFLITE_METADATA", len(model.buffers))]
    model.buffers.append(schema.BufferT(np.frombuffer(builder.Output(), np.uint8)))
    return packed(model)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (T(np.zeros((1, 6, 10, 3), np.uint8), 0.02, 100), lambda pixels: (pixels - 100) * 0.02),
        (T(np.zeros((1, 6, 10, 3), np.uint8)), lambda pixels: pixels),
        (out(1, 6, 10, 3), lambda pixels: (pixels - 127.5) / 64),
    ],
)
def test_only_a_float_input_is_normalised(jaxnn_command, tmp_path, photo, x, expected):
    y = T(np.zeros(1, x.values.dtype), x.scale, x.zero)
    data = packed(Model().add("RESHAPE", [x, const([1, 18, 10])], [y]).model)
    (tmp_path / "a.tflite").write_bytes(with_normalization(data, 127.5, 64))
    jaxnn_command("run", "a.tflite", "a.png", "-o", "out", "--task", "arrays")
    result = np.load(tmp_path / "out" / "a.out.npz")["arr_0"]
    assert_close(result.ravel(), expected(np.float32(photo)).ravel())


@pytest.mark.parametrize("first", ["???", "background", "__background__", None])
def test_an_ssds_classes_start_after_the_background(jaxnn_command, tmp_path, first):
    model = draw("TFLite_Detection_PostProcess", "float32", 0)
    graph = jaxnn.load(model.write(tmp_path / "post.tflite")).graph
    # One input, from which both of the operator's come.
    whole, stored = Model(), [T(x, stored=True) for x in model.feeds]
    x, total = out(1, 4, 4, 3), out()
    whole.add("SUM", [x, const([0, 1, 2, 3])], [total], "Reducer")
    parts = [out(*each.shape) for each in model.feeds]
    for part, each in zip(parts, stored):
        whole.add("ADD", [total, each], [part], "Add")
    anchors = [T(np.array(w[...]), stored=True) for w in graph_weights(tmp_path / "post.tflite")]
    options = bytes(model.graph.operators[0].customOptions)
    whole.add("TFLite_Detection_PostProcess", parts + anchors, [out() for _ in range(4)], options)
    names = [f"class{index}" for index in range(graph.nodes[0].op.num_classes)]
    (tmp_path / "map.txt").write_text("\n".join([first, *names] if first else names))
    np.save(tmp_path / "x.npy", np.zeros((4, 4, 3)))
    arguments = whole.write(tmp_path / "a.tflite"), "x.npy", "--labels", "map.txt", "--json"
    with pytest.warns(UserWarning, match="may hold more objects"):  # Random scores fill every row.
        (report,) = json.loads(jaxnn_command("run", *arguments).out)
    assert report["detections"]
    assert all(item["label"] == names[item["class"]] for item in report["detections"])


def graph_weights(path):
    return [w for own in jaxnn.load(path).weights.values() for w in own.values()]


@pytest.mark.parametrize(("kind", "y"), [("DIV", 0), ("MUL", 3e38), ("ADD", 3e38), ("SUB", -3e38)])
@pytest.mark.parametrize("activation", [0, 1])
def test_a_result_beyond_the_floats_ends_at_the_largest(tmp_path, kind, y, activation):
    operands = [T(np.float32([3e38, -3e38, 2])), T(np.float32([y] * 3))]
    model = Model().add(kind, operands, [out(3)], kind.title(), fusedActivationFunction=activation)
    path = model.write(tmp_path / "a.tflite")
    (expected,) = run_litert(path.read_bytes(), model.feeds)
    np.testing.assert_array_equal(jaxnn.load(path)(*model.feeds), expected)


@pytest.mark.parametrize("after", ["CONCATENATION", "AVERAGE_POOL_2D", "MAX_POOL_2D"])
def test_scales_that_must_be_equal_stay_so_when_a_head_widens_one(tmp_path, after):
    d = Draw(after, "int8", 0)
    x, narrow = d.x(1, 4, 4, 3), (1e-4, 3)
    head, other, y = (T(np.zeros((1, 4, 4, 4), np.int8), *narrow) for _ in range(3))
    model = Model().add("CONV_2D", [x, *d.filter(4, 1, 1, 3)], [head], "Conv2D", **UNIT)
    if after == "CONCATENATION":
        model.add("CONV_2D", [x, *d.filter(4, 1, 1, 3)], [other], "Conv2D", **UNIT)
        model.add(after, [other, head], [y], "Concatenation", axis=3)
    else:
        model.add(after, [head], [y], "Pool2D", filterWidth=2, filterHeight=2, **UNIT)
    net = jaxnn.load(model.write(tmp_path / "a.tflite"))
    net = net.replace_head(6, layers="t3", samples=[normal(1, 4, 4, 3)])
    jaxnn.save(net, path := tmp_path / "b.tflite")
    tensors = jaxnn.load(path).graph.tensors
    (scale,) = {tensor.scales[0] for name, tensor in tensors.items() if name != "t0"}
    assert scale > 2 * narrow[0]
    assert_same_outputs(net(x.values), run_litert(path.read_bytes(), [x.values]))
    (accelerated,) = run_litert(path.read_bytes(), [x.values], OpResolverType.AUTO)
    np.testing.assert_allclose(accelerated, net(x.values), atol=1)


def test_no_signature_is_lost_in_silence(jaxnn_command, tmp_path):
    model = classifier("float32")
    model.model.subgraphs.append(model.graph)
    model.model.signatureDefs = [
        schema.SignatureDefT([], [], key, subgraphIndex=index)
        for index, key in enumerate(["encode", "decode"])
    ]
    net = jaxnn.load(path := model.write(tmp_path / "a.tflite"))
    for derived in (net, net.without_softmax(), net.replace_head(2)):
        jaxnn.save(derived, path)
        assert list(open_litert(path.read_bytes()).get_signature_list()) == ["encode", "decode"]
    assert jaxnn.verify(net).passed
    with pytest.warns(UserWarning, match="and not 'decode'"):
        jaxnn.save(net, tmp_path / "b.param")
    jaxnn.save(net.cut(net.outputs), tmp_path / "c.tflite")


def test_saving_names_the_release_that_a_file_needs(net, tmp_path):
    with pytest.warns(UserWarning, match="needs ncnn 20261020 or later, for bf16 weights"):
        jaxnn.save(net, tmp_path / "a.param", storage="bf16")


def test_the_blobs_of_a_binary_graph_keep_the_numbers_that_its_application_knows(net, tmp_path):
    jaxnn.save(net, tmp_path / "a.param.bin")
    part, x = jaxnn.load(tmp_path / "a.param.bin").cut(["10", "7"], "3"), normal(4, 8, 8)
    jaxnn.save(part, path := tmp_path / "b.param.bin")
    for ours, theirs in zip(part(x), run_ncnn(path, {"3": x}, ["10", "7"]), strict=True):
        assert_close(ours, theirs)
    assert set(jaxnn.load(path).outputs) == {"10", "7"}


def test_a_power_of_zero_or_less_is_the_same_in_ncnn(tmp_path):
    operands = T(np.float32([0, -2, 3, -1] * 4)), T(np.float32([3]), stored=True)
    model = Model().add("POW", operands, [out(16)])
    path = model.write(tmp_path / "a.tflite")
    jaxnn.save(net := jaxnn.load(path), tmp_path / "b.param")
    (y,) = run_ncnn(tmp_path / "b.param", {"t0": model.feeds[0]}, net.outputs)
    assert_close(y, *run_litert(path.read_bytes(), model.feeds))


def test_an_lstm_clips_its_cells_in_ncnn_too(tmp_path):
    def gates(*shape):
        return [T(normal(*shape, seed=gate) + 1, stored=True) for gate in range(4)]

    x = T(np.float32(np.repeat([2, -0.3], [15, 5])[None, :, None] + normal(1, 20, 4) / 4))
    states = [T(np.zeros((1, 3), np.float32), state=True) for _ in range(2)]
    operands = [x, *gates(3, 4), *gates(3, 3), *[None] * 3, *gates(3), None, None, *states]
    options = {"cellClip": 1.5, "fusedActivationFunction": 4}
    model = Model().add(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        operands,
        [out(1, 20, 3)],
        "UnidirectionalSequenceLSTM",
        **options,
    )
    path = model.write(tmp_path / "a.tflite")
    jaxnn.save(net := jaxnn.load(path), tmp_path / "b.param")
    (y,) = run_ncnn(tmp_path / "b.param", {"t0": x.values[0]}, net.outputs)
    assert_close(y, run_litert(path.read_bytes(), [x.values])[0][0])


def test_nan_among_the_weights_is_a_warning_on_saving_and_on_loading(net, model):
    net.weights["123"]["bias"][...] *= np.nan
    for use in (lambda: jaxnn.save(net, model), lambda: jaxnn.load(model)):
        with pytest.warns(UserWarning, match="NaN among the weights of '123'"):
            use()
