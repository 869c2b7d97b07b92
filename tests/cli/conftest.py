import sys
import warnings
from types import SimpleNamespace

import pytest

from jaxnn.cli import main


@pytest.fixture
def jaxnn_command(monkeypatch, capsys, tmp_path):
    """Runs the command line in this process, from a temporary folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxnn", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        status = stop.value.code
        message = status if isinstance(status, str) else ""
        return SimpleNamespace(failed=bool(status), out=out, err=err + message)

    return run
