"""Lazy imports and Numba's compilation cache, in a new interpreter."""

import runpy
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import sklearn_eigenpro
from sklearn_eigenpro.backends.cpu.jit import compile_loop

FIT_SCRIPT = """
import sys, numpy
from sklearn_eigenpro import EigenProRegressor
MODULES = "numba", "llvmlite", "cupy", "dask", "distributed", "matplotlib", "tqdm"
X = numpy.random.default_rng(0).random({shape})
assert EigenProRegressor().fit(X, X[:, 0]).score(X, X[:, 0]) > 0.99
print([name for name in MODULES if name in sys.modules])
"""


def run_fit_in_subprocess(shape, working_directory):
    command = [sys.executable, "-c", FIT_SCRIPT.format(shape=shape)]
    return subprocess.check_output(command, cwd=working_directory, text=True).strip()


def test_small_fit_does_not_import_optional_dependencies():
    assert (
        run_fit_in_subprocess((1000, 2), Path(sklearn_eigenpro.__file__).parents[1])
        == "[]"
    )


def test_numba_compiles_without_writable_cache_directory(tmp_path, monkeypatch):
    # A regular file at each cache directory path is unwritable even for root.
    (cache_path := tmp_path / "__pycache__").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(cache_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(cache_path))
    (source_path := tmp_path / "loops.py").write_text("def square(x): return x * x")
    square = runpy.run_path(source_path)["square"]
    with pytest.raises(RuntimeError, match="cannot cache"):
        numba.njit(cache=True)(square)
    assert compile_loop(square, (numba.int64,))(3) == 9
