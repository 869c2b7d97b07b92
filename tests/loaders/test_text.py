"""The text `.param`, as people really have it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxnn
from jaxnn.loaders.ncnn import binary, text
from jaxnn.loaders.ncnn.line import Line
from tests.oracle import assert_close, normal, run_ncnn, write_model

X = np.float32([-8, -1, 0.25, 3, 9])


def one_layer(folder, line):
    return write_model(folder, "Input x 0 1 x", line)


def saved(net, folder):
    jaxnn.save(net, folder / "saved.param")
    return folder / "saved.param"


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\n", b"\r"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b" ", b"\t"),
        lambda data: b"\n" + data.replace(b"\n", b"  \n \t\n"),
        bytes.rstrip,
    ],
)
def test_a_file_saved_by_hand_is_the_same_net(model, tmp_path, change):
    clean = model.read_bytes()
    model.write_bytes(change(clean))
    assert saved(jaxnn.load(model), tmp_path).read_bytes() == clean


def test_odd_and_repeated_names_get_valid_keys_and_are_saved_as_they_were(tmp_path):
    names = [b"a/b.c:0", b"007", b"items", "卷积".encode(), b"\xbe\xed", b"items", b"items#2"]
    blobs = [b"x", *(b"%d\xff" % i for i in range(len(names)))]
    rows = [b"Bias %s 1 1 %s %s 0=1" % row for row in zip(names, blobs, blobs[1:])]
    path = tmp_path / "names.param"
    path.write_bytes(b"\n".join([b"7767517", b"8 8", b"Input x 0 1 x", *rows]))
    net = jaxnn.load(path, seed=0)
    assert list(net.weights) == [
        "a/b.c:0",
        "007",
        "items",
        "卷积",
        r"\xbe\xed",
        "items#3",
        "items#2",
    ]
    assert net(normal(1, 2, 2)).shape == (1, 2, 2)
    assert saved(net, tmp_path).read_bytes().split() == path.read_bytes().split()


def test_a_repeated_blob_name_means_its_first_blob_as_in_ncnn(tmp_path):
    lines = ["Input x 0 1 x", "Split s 1 2 x a b", "ReLU r 1 1 b a", "AbsVal v 1 1 a y"]
    path = write_model(tmp_path, *lines)
    net = jaxnn.load(path)
    assert net.outputs == ("a#2", "y")
    assert_close(net(X)[1], *run_ncnn(saved(net, tmp_path), {"x": X}, ["y"]))


@pytest.mark.parametrize("two", ["2", "2.f", "2.", "+2.0", "2e0", "2e+00", ".2E1"])
def test_a_number_is_what_its_author_meant_and_is_saved_for_ncnn(tmp_path, two):
    net = jaxnn.load(one_layer(tmp_path, f"Clip c 1 1 x y 0=-3.402823e+38 1={two}"))
    assert_close(net(X), X.clip(max=2))
    assert "1=2.000000e+00" in saved(net, tmp_path).read_text()


@pytest.mark.parametrize("bounds", ["0=-inf 1=inf", "0=-1e39 1=1e39"])
def test_infinity_warns_and_is_saved_as_the_largest_float(tmp_path, bounds):
    with pytest.warns(UserWarning, match="line 4.*infinity"):
        net = jaxnn.load(one_layer(tmp_path, f"Clip c 1 1 x y {bounds}"))
    assert_close(net(X), X)
    assert "0=-3.402823e+38 1=3.402823e+38" in saved(net, tmp_path).read_text()


@pytest.mark.parametrize(
    ("array", "warning"),
    [
        ("-23310=2,0.0,6.0", None),
        ("10=0.0,6.0", None),
        ("10=0,6", None),
        ("10=0.5,6", None),
        ("-23310=2,1,6.5", "mixes integers and floats"),
        ("10=0.0,6.0 9=2.0", "must be an integer"),
    ],
)
def test_arrays_and_mistyped_numbers_are_read_as_in_ncnn(tmp_path, recwarn, array, warning):
    path = one_layer(tmp_path, f"InnerProduct c 1 1 x y 0=5 2=25 9=3 {array}")
    path.with_suffix(".bin").write_bytes(bytes(4) + np.eye(5, dtype=np.float32).tobytes())
    net = jaxnn.load(path)
    assert [warning in str(each.message) for each in recwarn] == [True] * bool(warning)
    for file in (path, saved(net, tmp_path)):
        assert_close(net(X), *run_ncnn(file, {"x": X}, ["y"]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("Clip c 1 1 x y 1=0,500000", r"'c' \(Clip\) parameter 1 \(max\).*decimal comma"),
        ("Clip c 1 1 x y 1=5,000000e-01", "decimal commas"),
        ("Eltwise c 2 1 x x y -23301=2,0,5,0,5", "decimal commas"),
        ("Clip c 1 1 x y 1=nan", "must be a number"),
        ("Clip c 1 1 x y 1=1.2.3", "where a number belongs"),
        ("Clip c 1 1 x y 1", "where an id=value belongs"),
        ("Clip c 1 1 x y 32=1", "ids run from 0 to 31"),
        ("Clip c 1 1 x 0=1", "names fewer"),
        ("Clip c 2 1 x x y", "has 2 inputs, but takes 1"),
        ('Reshape c 1 1 x y 6="1,0w', "closing quote"),
        ("Reshape c 1 1 x y 6=__import__(os)", "where a number belongs"),
        ('Reshape c 1 1 x y 6="exit(1)"', "malformed expression"),
        ("Pooling c 1 1 x y 0=7", r"must be one of \[0, 1\]"),
        ("Convolution c 1 1 x y 0=4 1=3 3=0 6=36", "stride_w.*at least 1"),
        ("Convolution c 1 1 x y 0=4 1=3 6=35", "35 weights.*4 x 3 x 3"),
        ("Convolution c 1 1 x y 0=4 1=3 6=36 9=3", "needs 2 activation_params for CLIP"),
        ("Scale c 2 1 x x y 0=-233 1=1", "no bias to add"),
        ("Eltwise c 2 1 x x y 0=1 -23301=1,0.5", "one coefficient"),
        ("Yolov3DetectionOutput c 1 1 x y", "needs a scale and a mask"),
        ("Bias c 1 1 x y 0=-4", "impossible shape"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, message):
    with pytest.raises(jaxnn.Error, match=rf"model\.param: line 4: .*{message}"):
        jaxnn.load(one_layer(tmp_path, line), seed=0)


def test_lines_past_the_count_are_ignored_and_too_few_are_an_error(tmp_path):
    path = one_layer(tmp_path, "ReLU r 1 1 x y")
    clean = path.read_text()
    path.write_text(clean + "AbsVal v 1 1 y z\n")
    with pytest.warns(UserWarning, match="line 5 on is ignored") as caught:
        assert jaxnn.load(path).outputs == ("y",)
    assert caught[0].filename == __file__
    path.write_text(clean.replace("2 2", "3 3"))
    with pytest.raises(jaxnn.Error, match="declares 3 layers, but has 2"):
        jaxnn.load(path)


def test_unknown_ids_hints_and_strings_are_kept(tmp_path):
    pairs = '6="1,0w" 25=7 26=1.500000e+00 -23330=4,2,1,5,1 31=1'
    path = saved(jaxnn.load(one_layer(tmp_path, f"Reshape r 1 1 x y {pairs}")), tmp_path)
    assert path.read_text().endswith(f"{pairs}\n")
    assert_close(jaxnn.load(path)(X), *run_ncnn(path, {"x": X}, ["y"]))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Softmax s 1 1 x y 0=1", lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        ("Reduction r 1 1 x y 0=3 1=0 -23303=2,2,3", lambda x: x.mean((1, 2))),
        ("Reduction r 1 1 x y 1=0 -23303=2,1,-1", lambda x: x.sum((0, 2))),
    ],
)
def test_a_layer_from_an_old_converter_loads_and_is_saved_for_todays_ncnn(tmp_path, line, expected):
    with pytest.warns(UserWarning, match="old converter"):
        net = jaxnn.load(one_layer(tmp_path, line))
    x = normal(2, 3, 4)
    assert_close(net(x), expected(x))
    assert_close(net(x), *run_ncnn(saved(net, tmp_path), {"x": x}, ["y"]))


integers = st.integers(-(2**22), 2**22)
reals = st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False).filter(
    bool
)
strings = st.text("abc,()*+ 019", max_size=9)
arrays = st.lists(integers, max_size=4).map(tuple) | st.lists(reals, max_size=4).map(tuple)


@pytest.mark.parametrize("form", [text, binary])
@given(params=st.dictionaries(st.integers(0, 31), integers | reals | strings | arrays, max_size=6))
def test_any_parameters_survive_writing_and_reading(form, params):
    data = form.serialize([Line("Custom3", b"layer", (b"0",), (b"1",), params)])
    (line,) = form.parse(data, pytest.fail)
    assert (line.kind, repr(line.params)) == ("Custom3", repr(params))
