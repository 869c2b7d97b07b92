"""The arena and the missing operators, against TFLite Micro itself, and the source code for it."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import jaxnn
from jaxnn.files import read_graph
from jaxnn.formats.tflite.micro.kernels import KERNELS
from jaxnn.passes.memory import memory
from tests.litert import Model, T, const, invoke, open_litert, packed, schema
from tests.loaders.tflite_models import classifier
from tests.micro import runs
from tests.ops.tflite_cases import CASES, Draw, draw
from tests.oracle import DATA, needs_data, normal

pytest.importorskip("tflite_micro")
pytestmark = pytest.mark.usefixtures("_quick_compiles")

EVERYTHING = "JAXNN_ALL_CASES" in os.environ
SMALL = "abpn_x2 wake_word kws_dscnn_* m*_speech_int8 mnist_* person_* resnet8_* toycar_* vww_*"


def declared(path):
    return memory(read_graph(Path(path)), {})


def assert_tight(sizes, slack=0):
    """Each model runs in an arena of its size, and not in one that is 5% smaller."""
    smaller = {path: int(size / 1.05) - slack for path, size in sizes.items()}
    assert dict(zip(sizes, runs(*sizes.items()))) == dict.fromkeys(sizes, True)
    assert dict(zip(sizes, runs(*smaller.items()))) == dict.fromkeys(sizes, False)


def assert_agrees(paths, slack=0):
    found = {path: declared(path) for path in paths}
    assert_tight({path: m.bytes for path, m in found.items() if not m.lacking}, slack)
    lacking = [path for path, m in found.items() if m.lacking]
    results = runs(*((path, 2 * found[path].bytes) for path in lacking))
    assert [path for path, ran in zip(lacking, results) if ran] == []


def with_shapes(model):
    """The tests' models leave those of their results to LiteRT, but TFLite Micro infers none."""
    invoke(interpreter := open_litert(packed(model.model)), model.feeds)
    for details in interpreter.get_tensor_details():
        if details["index"] < len(model.graph.tensors):
            model.graph.tensors[details["index"]].shape = list(details["shape"])
    return model


def test_each_operator_gets_its_arena_or_is_named_as_lacking(tmp_path):
    # It refuses the scales that these two cases have for their state and their intermediates.
    refused = {("SVDF", "int8"), ("UNIDIRECTIONAL_SEQUENCE_LSTM", "int8")}
    cases = [case for case in CASES if case[0] in KERNELS and case not in refused]
    paths = [
        with_shapes(draw(kind, dtype, seed)).write(tmp_path / f"{kind} {dtype} {seed}.tflite")
        for kind, dtype in (cases if EVERYTHING else cases[::3])
        for seed in range(3 if EVERYTHING else 1)
    ]
    assert_agrees(paths, slack=128)  # These arenas are of about a kilobyte.


@needs_data
def test_real_models_run_in_their_arena():
    patterns = ["*"] if EVERYTHING else SMALL.split()
    paths = [path for each in patterns for path in DATA.glob(f"corpus/*/{each}.tflite")]
    # That one declares wrong shapes, which LiteRT works out anew.
    assert_agrees([path for path in paths if not path.name.startswith("ultraface")])


def test_the_figure_of_a_net_holds_for_the_file_that_it_saves(net, tmp_path):
    jaxnn.save(net, tmp_path / "float.tflite")
    floats, samples = jaxnn.load(tmp_path / "float.tflite"), [normal(1, 8, 8, 3)]
    nets = {
        "float": floats,
        "int8": jaxnn.quantize(floats, samples),
        "cut": floats.cut(floats.graph.nodes[1].outputs),
    }
    for name, each in nets.items():
        jaxnn.save(each, tmp_path / f"{name}.tflite")
    assert_tight({tmp_path / f"{n}.tflite": x.summary().memory.bytes for n, x in nets.items()})


def test_weights_that_are_unpacked_count(tmp_path):
    d = Draw("int4", "int8", 0)
    models = {}
    kinds = ("FULLY_CONNECTED", (50, 64), "FullyConnected"), ("CONV_2D", (50, 1, 1, 64), "Conv2D")
    for name, shape, table in kinds:
        for per_channel in False, True:
            kernel, bias = d.filter(*shape, per_channel=per_channel)
            kernel.values, kernel.type = kernel.values // 32, "INT4"
            options = {"strideW": 1, "strideH": 1} if name == "CONV_2D" else {}
            operands = [d.x(1, 1, 1, 64), kernel, bias]
            models[f"{name} {per_channel}"] = Model().add(name, operands, [d.y()], table, **options)
    early, x = Model(), T(normal(1, 64))
    kernels = [T(normal(64, 64)) for _ in range(2)]
    for floats in kernels:
        early.add("DEQUANTIZE", d.filter(64, 64, per_channel=False)[:1], [floats])
    for floats in kernels:
        early.add("FULLY_CONNECTED", [x, floats, None], [x := T(normal(1))], "FullyConnected")
    models["early"] = early
    assert_agrees([with_shapes(m).write(tmp_path / f"{n}.tflite") for n, m in models.items()])


def test_the_limits_of_kernels_are_lacking_too(tmp_path):
    x, y = T(normal(2, 3, 4)), T(normal(1))
    models = [
        Model().add("CONCATENATION", [x] * 11, [y], "Concatenation"),
        Model().add("TRANSPOSE", [x, T(np.int32([1, 0, 2]))], [y]),
        Model().add("REVERSE_V2", [x, const([0, 2])], [T(x.values)]),
    ]
    models[:2] = map(with_shapes, models[:2])
    paths = [model.write(tmp_path / f"{n}.tflite") for n, model in enumerate(models)]
    assert all(declared(path).lacking for path in paths)
    assert_agrees(paths)


def test_many_variables_get_their_records(tmp_path):
    model, x = Model(), T(normal(4))
    for index in range(20):
        handle = T(np.int32(0), type="RESOURCE")
        model.add("VAR_HANDLE", [], [handle], "VarHandle", container="", sharedName=str(index))
        model.add("ASSIGN_VARIABLE", [handle, x], [])
    assert_agrees([model.add("RELU", [x], [T(normal(4))]).write(tmp_path / "state.tflite")])


def test_a_file_with_a_plan_of_its_own_gets_room_for_that(tmp_path):
    model = Model().add("RELU", [T(normal(100))], [T(normal(100))])
    model.model.buffers.append(schema.BufferT(np.int32([1, 0, 2, -1, 8000]).view(np.uint8)))
    model.model.metadata = [schema.MetadataT("OfflineMemoryAllocation", 1)]
    assert_agrees([model.write(tmp_path / "planned.tflite")])


def test_inspect_names_what_is_lacking(jaxnn_command, tmp_path):
    x, y = T(np.uint8([1, 2]), 0.5), T(np.uint8([1, 2]), 0.5)
    model = Model().add("ADD", [x, x], [y], "Add").add("TILE", [y, const([2])], [T(y.values, 0.5)])
    shown = jaxnn_command("inspect", model.write(tmp_path / "model.tflite")).out
    assert re.search(r"RAM +[\d,]+ bytes \(TFLite Micro arena\)", shown)
    assert "TFLite Micro has no ADD of uint8; TILE" in shown
    assert "has no ADD of uint8" in jaxnn_command("convert", "model.tflite", "model.cc").err
    assert not list(tmp_path.glob("model.[ch]*"))


RESOLVER = """
#include <cstdio>
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
#define ADD(name) TfLiteStatus name() { return ++count > N ? kTfLiteError : kTfLiteOk; }
namespace tflite {
template <int N> struct MicroMutableOpResolver {
  int count = 0;
  ADD(AddConv2D) ADD(AddFullyConnected) ADD(AddReshape) ADD(AddSoftmax)
};
}
"""
PROGRAM = """
int main() {
  model_2_int_op_resolver resolver;
  if (model_2_int_add_operators(resolver) != kTfLiteOk || resolver.count != 4) return 1;
  if (reinterpret_cast<size_t>(model_2_int_tflite) % 16) return 2;
  printf("%d ", MODEL_2_INT_ARENA_SIZE);
  fwrite(model_2_int_tflite, 1, MODEL_2_INT_TFLITE_SIZE, stdout);
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
@pytest.mark.parametrize(("suffix", "compiler"), [(".cc", "g++"), (".c", "gcc")])
def test_the_source_compiles_whatever_the_names(suffix, compiler, jaxnn_command, tmp_path):
    model = classifier("int8")
    model.graph.tensors[0].name = 'x */ "é\n#error\\'
    model.write(tmp_path / "model.tflite")
    assert not jaxnn_command("convert", "model.tflite", f"out/2-int{suffix}").failed
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"2-int.h", f"2-int{suffix}"}
    (folder := tmp_path / "tensorflow/lite/micro").mkdir(parents=True)
    (folder / "micro_mutable_op_resolver.h").write_text(RESOLVER)
    (tmp_path / "main.cc").write_text(f'#include "out/2-int.h"\n{PROGRAM}')
    for inputs in f"{compiler} -c out/2-int{suffix}", "g++ -std=c++11 -I. main.cc 2-int.o":
        subprocess.run([*inputs.split(), "-Wall", "-Wextra", "-pedantic", "-Werror"], check=True)
    arena, data = subprocess.check_output(["./a.out"]).split(b" ", 1)
    (tmp_path / "held.tflite").write_bytes(data)
    assert_tight({tmp_path / "held.tflite": int(arena)})


def test_headers_come_with_the_model_and_replace_only_their_own(jaxnn_command, model, tmp_path):
    for _ in range(2):
        assert not jaxnn_command("convert", model, "net.tflite", "--headers").failed
    digits = re.findall(r"0x(..),", (tmp_path / "net.cc").read_text())
    assert bytes.fromhex("".join(digits)) == (tmp_path / "net.tflite").read_bytes()
    (tmp_path / "main.cc").write_text("int main() {}")
    assert "would overwrite main.cc" in jaxnn_command("convert", model, "main.h").err
    assert (tmp_path / "main.cc").read_text() == "int main() {}"
