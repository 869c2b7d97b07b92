"""Reading and writing `.onnx` files."""

import subprocess
import sys
from dataclasses import replace

import jax
import numpy as np
import onnx
import pytest
from flax import nnx
from onnx import helper

import jaxnn
from jaxnn.net import derive
from tests.onnx_models import (
    CLASSIFIER,
    CLASSIFIER_WEIGHTS,
    assert_agrees,
    assert_close,
    assert_saves,
    classifier,
    in_runtime,
    proto,
    random,
    write,
)

pytestmark = pytest.mark.usefixtures("_quick_compiles")
PRODUCT = "(float[1,200] x) => (float[1,100] y) { y = MatMul(x, w) }"


def trained(net):
    nnx.update(net, jax.tree.map(lambda w: w * 1.0001 + 1e-4, nnx.state(net, nnx.Param)))
    return net


def trainable(net):
    return {(v.layer, v.name) for v in net.variables() if v.trains}


def saved(model, path):
    onnx.save(model, path)
    return path


def test_importing_jaxnn_does_not_import_onnx():
    program = "import sys, jaxnn.cli.run; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_an_unchanged_net_is_saved_as_it_was(tmp_path):
    model = onnx.shape_inference.infer_shapes(proto(CLASSIFIER, 13, **CLASSIFIER_WEIGHTS))
    model.doc_string, model.graph.node[0].doc_string = "about", "the stem"
    helper.set_model_props(model, {"author": "me"})
    jaxnn.save(jaxnn.load(saved(model, tmp_path / "a.onnx")), tmp_path / "b.onnx")
    copy = onnx.load(tmp_path / "b.onnx")
    for each in model, copy:
        each.graph.initializer.sort(key=lambda x: x.name)
    assert onnx.printer.to_text(copy) == onnx.printer.to_text(model)
    assert copy.graph.node[0].doc_string == "the stem"


def test_a_shared_weight_is_one_variable_and_is_saved_once(tmp_path):
    text = """(int64[1,2] ids) => (float[1,2,6] y) {
        [embed] a = Gather(table, ids)
        back = Transpose(table)
        b = MatMul(a, square)
        same = Identity(square)
        c = MatMul(b, same)
        y = MatMul(c, back)
    }"""
    net = jaxnn.load(write(tmp_path / "a.onnx", text, table=(6, 4), square=(4, 4)))
    assert trainable(net) == {("embed", "data"), ("b", "weight")}
    model = assert_saves(trained(net), tmp_path / "b.onnx", np.array([[1, 5]]))
    assert sorted(x.name for x in model.graph.initializer) == ["square", "table"]


def test_shapes_anchors_and_factors_never_train(tmp_path):
    text = """(float[1,2,3,4] x) => (y) {
        [dense] a = MatMul(x, w)
        [bias] b = Add(a, shift)
        s = Shape(b) f = Cast<to=1>(s) g = Mul(f, doubling) sizes = Cast<to=7>(g)
        c = Resize(b, "", "", sizes)
        [grid] d = Add(c, anchors)
        y = Mul(d, half)
    }"""
    stored = {"w": (4, 4), "shift": (4,), "anchors": (6, 8), "half": np.float32(0.5)}
    path = write(tmp_path / "a.onnx", text, doubling=np.float32([1, 1, 2, 2]), **stored)
    net = assert_agrees(path, random(1, 2, 3, 4))
    assert trainable(net) == {("dense", "weight"), ("bias", "b")}
    assert list(net.weights) == ["dense", "bias", "grid"]


def test_a_kernel_that_is_reshaped_or_transposed_is_the_layers_own(tmp_path):
    text = """(float[1,6] x) => (float[1,2] y) {
        k = Reshape(flat, sizes) t = Transpose(k) [dense] y = MatMul(x, t) }"""
    net = jaxnn.load(write(tmp_path / "a.onnx", text, flat=(12,), sizes=[2, 6]))
    assert net.weights["dense"]["weight"].shape == (6, 2)
    model = assert_saves(trained(net), tmp_path / "b.onnx", random(1, 6))
    assert [node.op_type for node in model.graph.node] == ["Reshape", "Transpose", "MatMul"]


def test_local_functions_and_unsorted_nodes_run(tmp_path):
    text = """(float[2] x) => (float[2] y) { y = own.Twice<slope=0.3>(a) a = Neg(x) }
        <domain: "own", opset_import: ["": 17]>
        Twice<slope>(u) => (w) { v = LeakyRelu<alpha: float = @slope>(u) w = Add(v, v) }"""
    net = assert_agrees(write(tmp_path / "a.onnx", text), x := np.float32([1, -2]))
    assert_saves(net, tmp_path / "b.onnx", x)


def test_an_old_file_lists_its_new_weights_among_its_inputs(tmp_path):
    model = proto(CLASSIFIER, 8, **CLASSIFIER_WEIGHTS)
    model.ir_version, stored = 3, model.graph.initializer
    model.graph.input.extend(helper.make_tensor_value_info(x.name, 1, x.dims) for x in stored)
    net = jaxnn.load(saved(model, tmp_path / "a.onnx"))
    assert net.inputs == ("image",)
    assert_saves(jaxnn.optimize(net).replace_head(3), tmp_path / "b.onnx", random(2, 3, 8, 8))


def test_a_newer_ir_version_is_tried(tmp_path):
    (model := proto(PRODUCT, w=(200, 100))).ir_version = 200
    assert jaxnn.load(saved(model, tmp_path / "a.onnx"))(random(1, 200)).shape == (1, 100)


def test_half_storage_is_kept_until_it_would_lose_training(tmp_path):
    net, x = jaxnn.load(classifier(tmp_path)), random(1, 3, 8, 8)
    jaxnn.save(net, half := tmp_path / "half.onnx", storage="fp16")
    jaxnn.save(net := assert_agrees(half, x), path := tmp_path / "b.onnx")
    assert path.stat().st_size == half.stat().st_size < 0.6 * classifier(tmp_path).stat().st_size
    assert_saves(trained(net), path, x, tolerance=1e-6)


def test_a_trained_model_of_float16_computes_in_float32_between_the_same_ends(tmp_path):
    text = "(float16[1,4] x) => (float16[1,3] y) { a = MatMul(x, w) y = Mul(a, two) }"
    path = write(tmp_path / "a.onnx", text, w=np.float16(random(4, 3)), two=np.float16(2))
    net = assert_agrees(path, x := np.float16(random(1, 4)), tolerance=2e-3)
    assert (net(x).dtype, net(np.float32(x)).dtype) == (np.float16, np.float32)
    assert_saves(trained(net), path, x, tolerance=1e-3)
    assert_close(jax.tree.leaves(jaxnn.load(path)), jax.tree.leaves(net), 0)


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "model").mkdir()
    model, path = proto(PRODUCT, w=(200, 100)), folder / "a.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    return path


def relocated(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = str(location)
    path.write_bytes(model.SerializeToString())
    return path


def test_external_data_stays_external_and_harms_no_other_model(external):
    net, before = assert_agrees(external, x := random(1, 200)), in_runtime(external, x)
    assert jaxnn.verify(external).passed
    jaxnn.save(net, copy := external.with_name("b.onnx"))
    renamed = copy.rename(external.with_name("c.onnx"))
    for _ in range(2):
        assert_saves(trained(net), copy, x)
    assert copy.stat().st_size < 1000
    assert len(list(external.parent.iterdir())) == 6
    assert_close([in_runtime(path, x) for path in (external, renamed)], before * 2, 0)


def test_external_data_that_is_missing_or_short_is_named(external):
    (data := external.with_name("weights.bin")).write_bytes(bytes(100))
    with pytest.raises(jaxnn.Error, match=r"needs 80,000 bytes of 'weights\.bin', which has 100"):
        jaxnn.load(external)
    data.unlink()
    with pytest.raises(jaxnn.Error, match=r"'weights\.bin', which is missing"):
        jaxnn.load(external)


def test_external_data_outside_the_folder_is_never_read(external, tmp_path):
    outside = external.with_name("weights.bin").rename(tmp_path / "weights.bin")
    external.with_name("link").symlink_to(outside)
    for location in "../weights.bin", outside, "link":
        with pytest.raises(jaxnn.Error, match="outside the model's folder"):
            jaxnn.load(relocated(external, location))


@pytest.mark.parametrize("dims", [[200, 99], [10**4, 10**5], [2**40, 2**40], [-200, -100]])
@pytest.mark.parametrize("shape", [(200, 100), (2, 2)])
def test_a_tensor_whose_size_is_not_its_datas_is_refused(tmp_path, dims, shape):
    (model := proto(PRODUCT, w=shape)).graph.initializer[0].dims[:] = dims
    with pytest.raises(jaxnn.Error, match=r"tensor 'w': .*(bytes|limit|negative)"):
        jaxnn.load(saved(model, tmp_path / "a.onnx"))


def nested(depth):
    inner = (
        f"t{depth} = Neg(x)" if not depth else nested(depth - 1).replace("y =", f"t{depth} =", 1)
    )
    return f"""y = If(c) <then_branch = a() => (t{depth}) {{ {inner} }},
        else_branch = b() => (e{depth}) {{ e{depth} = Abs(x) }}>"""


def doubling(depth):
    header = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    calls = (
        f"{header} F{n}(a) => (d) {{ b = own.F{n + 1}(a) c = own.F{n + 1}(b) d = own.F{n + 1}(c) }}"
        for n in range(depth)
    )
    return "y = own.F0(x) } " + " ".join(calls)[:-1]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y) y = Neg(a)", "has a cycle"),
        ("y = Add(x, lost)", "reads 'lost', which nothing gives"),
        ("a = Neg(x)", "no node that gives its output 'y'"),
        ("y = Neg(x) y = Abs(x)", "a name that another has"),
        (nested(17), "17 levels of subgraphs"),
        (doubling(15), "layers, but the limit is"),
        (doubling(1).replace("F1", "F0"), "calls itself"),
    ],
    ids=range(7),
)
def test_an_impossible_graph_is_refused(tmp_path, body, message):
    path = write(tmp_path / "a.onnx", f"(float[2] x, bool c) => (y) {{ {body} }}")
    with pytest.raises(jaxnn.Error, match=message):
        jaxnn.load(path)


def test_a_damaged_file_loads_or_is_refused(tmp_path):
    small = {"w": (2, 3, 1, 1), "sizes": [1, -1]}
    text = "(float[1,3,4,4] x) => (y) { a = Conv<strides=[2,2]>(x, w) y = Reshape(a, sizes) }"
    data, rng = proto(text, **small).SerializeToString(), np.random.default_rng(0)
    refused = 0
    for _ in range(300):
        damaged = bytearray(
            data[: rng.choice([len(data), rng.integers(4, len(data))], p=[0.9, 0.1])]
        )
        damaged[rng.integers(3, len(damaged))] = rng.integers(256)
        (path := tmp_path / "a.onnx").write_bytes(damaged)
        try:
            jaxnn.load(path).summary()
        except jaxnn.Error:
            refused += 1
    assert 50 < refused < 290


def test_ultralytics_metadata_is_read_as_data_and_follows_the_net(tmp_path):
    model = proto(CLASSIFIER.replace("3,8,8", "3,H,W"), **CLASSIFIER_WEIGHTS)
    said = {"task": "classify", "imgsz": "[8, 12]", "names": str(dict(enumerate("abcde")))}
    helper.set_model_props(model, said)
    net = jaxnn.load(saved(model, tmp_path / "a.onnx"))
    assert (net.metadata["labels"], net.input_shapes) == (tuple("abcde"), ((1, 3, 8, 12),))
    new = jaxnn.tasks.describe(net.replace_head(2), labels=["x", "y'"], mean=[1.0])
    model = assert_saves(new, path := tmp_path / "b.onnx", random(2, 3, 6, 6))
    assert jaxnn.load(path).metadata == new.metadata
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.onnx", "b.onnx"]
    jaxnn.save(derive(net, replace(net.graph, input_shapes=((1, 3, 4, 6),))), path)
    assert jaxnn.load(path).metadata["input_size"] == (4, 6)
    assert in_runtime(path, random(1, 3, 8, 8))[0].shape == (1, 5)
    helper.set_model_props(model, said | {"names": "__import__('sys').exit()"})
    with pytest.warns(UserWarning, match="its metadata is ignored"):
        assert not jaxnn.load(saved(model, path)).metadata
