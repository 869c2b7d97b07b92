import jax
import pytest

from jaxnn.formats.ncnn.runtime import Ncnn
from jaxnn.inspection import timing
from tests import corpus
from tests.oracle import needs_data

pytestmark = pytest.mark.usefixtures("_quick_compiles")


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(timing, "_ROUND_SECONDS", 0)
    monkeypatch.setattr(timing, "_PAUSE_SECONDS", 0)
    caching = jax.config.jax_enable_compilation_cache
    yield
    jax.config.update("jax_enable_compilation_cache", caching)


def figures(result):
    """How many each row of the table has."""
    rows = map(str.split, result.out.split("compiling, s\n")[1].splitlines())
    return {name: sum(float(x) >= 0 for x in cells) for name, *cells in rows}


def test_it_gives_latency_throughput_and_compile_time_beside_ncnn(jaxnn_command, model):
    result = jaxnn_command("bench", model, "--size", "12x10", "--batch-size", 2)
    assert "input data (3, 10, 12)" in result.out
    assert figures(result) == {"jaxnn": 3, "ncnn": 2}


def test_without_the_runtime_it_says_so_and_measures_jaxnn(jaxnn_command, model, monkeypatch):
    monkeypatch.setattr(Ncnn, "installed", classmethod(lambda _: False))
    model.with_suffix(".bin").unlink()
    with pytest.warns(UserWarning, match="pip install ncnn"):
        result = jaxnn_command("bench", model, "--random-weights", "--bf16")
    assert figures(result) == {"jaxnn": 3}


@needs_data
def test_an_integer_tflite_model_runs_beside_litert(jaxnn_command):
    result = jaxnn_command("bench", corpus.path("micro_speech_int8"), "--batch-size", 2)
    assert figures(result) == {"jaxnn": 3, "LiteRT": 2}
