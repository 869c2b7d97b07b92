"""ncnn as the reference, and the comparison that all tests share."""

import os
from contextlib import contextmanager
from pathlib import Path

import jax
import ncnn
import numpy as np
import pytest

DATA = Path(os.environ["JAXNN_TEST_DATA"]) if os.environ.get("JAXNN_TEST_DATA") else None
all_cases = bool(os.environ.get("JAXNN_ALL_CASES"))
needs_data = pytest.mark.skipif(DATA is None, reason="JAXNN_TEST_DATA does not name the test data")


@contextmanager
def open_ncnn(path, weights=None, **options):
    """An ncnn net in float32. Without a file of weights, they are all zero."""
    path = Path(path)
    weights = weights or path.with_name(path.name.split(".param")[0] + ".bin")
    with ncnn.Net() as net:
        for flag in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
            setattr(net.opt, f"use_{flag}", False)
        net.opt.use_winograd_convolution, net.opt.lightmode, net.opt.num_threads = False, False, 1
        for name, value in options.items():
            setattr(net.opt, name, value)
        load = net.load_param_bin if path.name.endswith(".param.bin") else net.load_param
        assert load(str(path)) == 0
        source = str(weights) if Path(weights).exists() else ncnn.DataReaderFromEmpty()
        assert net.load_model(source) == 0
        yield net


def run_ncnn(path, feeds, names, **options):
    """The named blobs. A feed may be an `ncnn.Mat`; a batch comes back on a leading axis."""
    key = int if str(path).endswith(".param.bin") else str
    with open_ncnn(path, **options) as net, net.create_extractor() as extractor:
        for name, x in feeds.items():
            if not isinstance(x, ncnn.Mat):
                x = np.array(
                    x, np.int32 if np.asarray(x).dtype == np.int32 else np.float32, order="C"
                )
            assert extractor.input(key(name), ncnn.Mat(x).clone()) == 0
        results = []
        for name in names:
            status, mat = extractor.extract(key(name))
            assert status == 0
            if mat.empty():
                results.append(np.zeros(0, np.float32))
            else:
                results.append(np.array(mat.numpy(batch_index=0) if mat.n > 1 else mat))
        return results


def assert_close(actual, expected, tolerance=1e-4):
    """The same shape, and values within a fraction of the largest expected magnitude."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    # ncnn marks an empty maximum with the lowest float, which is no measure of the others.
    largest = np.abs(expected[np.abs(expected) < 1e38]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * largest)


def write_model(folder, *lines, weights=b"", name="model"):
    """Writes layer lines, with their header, and gives the path of the `.param`."""
    blobs = sum(int(line.split()[3]) for line in lines)
    path = Path(folder, f"{name}.param")
    path.write_text("\n".join(["7767517", f"{len(lines)} {blobs}", *lines, ""]), encoding="utf-8")
    Path(folder, f"{name}.bin").write_bytes(weights)
    return path


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def used_rows(rows):
    """A detection layer's rows without the unused ones, which must all come last."""
    rows = np.asarray(rows)
    count = np.count_nonzero(rows[:, 0] != -1)
    assert (rows[count:, 0] == -1).all()
    return rows[:count]


def assert_same_result(kind, actual, expected):
    """`assert_close`, for layers too whose result ends in unused rows."""
    if kind == "Proposal":
        assert not actual[len(expected) :].any()
        actual = actual[: len(expected)]
    elif "DetectionOutput" in kind:
        actual, expected = used_rows(actual), expected.reshape(-1, 6)
    assert_close(actual, expected)


def assert_converts(net, path, inputs):
    """ncnn, on the converted file, gives the float net's outputs. Images are channels first."""

    def laid_out(x):
        if np.ndim(x) < 2 or len(x) > 1:
            return np.atleast_1d(x)
        return np.moveaxis(x[0], -1, 0) if x.ndim > 3 else x[0]

    with open_ncnn(path) as converted:
        names = converted.input_names(), converted.output_names()
    expected = net.dequantized()(dict(zip(net.inputs, inputs))).values()
    actual = run_ncnn(path, dict(zip(names[0], map(laid_out, inputs))), names[1])
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, laid_out(theirs))


@contextmanager
def compilations():
    """A list that gets an entry for each program that XLA compiles meanwhile."""
    found = []

    def listener(event, seconds, **_):
        if event.endswith("backend_compile_duration"):
            found.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield found
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
