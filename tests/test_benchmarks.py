"""The scripts in benchmarks/ need a GPU to run, but must keep up with the package's names."""

import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_a_script_imports(path, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    try:
        assert runpy.run_path(str(path))["__doc__"]
    except ModuleNotFoundError as error:
        if error.name not in ("diffusers", "monai", "timm", "transformers"):
            raise
        pytest.skip(f"needs {error.name}")
