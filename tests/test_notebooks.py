"""The notebooks in `examples/`, each in a kernel of its own."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import jaxnn
from tests.tasks.yolos import write_voc, yolo

NOTEBOOKS = sorted((Path(__file__).parent.parent / "examples").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@each_notebook
def test_only_a_notebook_that_needs_the_readers_files_is_stored_with_outputs(path):
    cells = code_cells(nbformat.read(path, as_version=4))
    assert cells
    assert any(cell.outputs or cell.execution_count for cell in cells) == (path.stem == "detector")


@pytest.mark.usefixtures("_quick_compiles")
@each_notebook
def test_a_notebook_runs_and_plots_without_warnings(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    if path.stem == "detector":
        jaxnn.save(yolo("v8 raw", "tflite"), tmp_path / "yolov8n.tflite")
        write_voc(tmp_path / "bccd", train=2, val=1)
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not [output.text for output in outputs if "Warning" in output.get("text", "")]
