import subprocess
import sys

import pytest

import jaxnn
from jaxnn.cli import arguments
from jaxnn.data import front_ends
from jaxnn.inspection.verification.verify import TOLERANCE
from jaxnn.tasks.recognition import decoders
from jaxnn.tasks.task import TASKS
from jaxnn.training.distillation import STEPS

WITHOUT_JAX = (
    "import sys; sys.modules.update(jax=None, numpy=None); import jaxnn.cli as c; c.main()"
)


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ("--help", 0, "write back shipped models"),
        ("finetune --help", 0, "--epochs"),
        ("quantize model.param", 2, "Missing option"),
        ("run model.param photo.png --mean 1,2", 1, "--mean must be one number or three"),
        ("run missing.param photo.png", 1, "error: missing.param: No such file"),
        ("quantize . -o out.param", 1, "loading ....\n"),
    ],
)
def test_help_and_mistakes_need_no_jax(line, status, expected):
    command = [sys.executable, "-c", WITHOUT_JAX, *line.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == status
    assert expected in result.stdout + result.stderr


def test_the_help_has_the_librarys_names_and_defaults():
    assert set(arguments.TASKS.split(", ")) == set(TASKS)
    assert arguments.DECODERS.split(", ") == decoders()
    assert arguments.FRONT_ENDS.split(", ") == list(front_ends.KNOWN)
    assert (arguments.STEPS, arguments.TOLERANCE) == (STEPS, TOLERANCE)


def test_every_public_name_can_be_imported():
    assert "load" in dir(jaxnn)
    assert all(getattr(jaxnn, name) for name in jaxnn.__all__)
