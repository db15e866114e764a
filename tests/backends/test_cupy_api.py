"""Checks against the real CuPy package that need no GPU. CI installs it."""

import importlib
import inspect
import operator

import numpy as np
import pytest

from sklearn_eigenpro import EigenProRegressor, kernels
from sklearn_eigenpro._estimators import backend_choice
from sklearn_eigenpro._estimators.kernel_choice import DISTANCE_KERNELS
from sklearn_eigenpro.backends import CupyBackend
from sklearn_eigenpro.backends.cuda.backend import build_cuda_source

from .. import fake_cupy
from ..reference import make_regression_data

pytestmark = pytest.mark.filterwarnings("ignore:::cupy")

# The contract tests pass on fake_cupy, so its names are all that the package uses.
USED_KEYWORDS = {
    **{f"cupy.{name}": keywords for name, keywords in fake_cupy.FORWARDED.items()},
    **{
        f"cupy.ndarray.{name}": keywords for name, keywords in fake_cupy.METHODS.items()
    },
    **fake_cupy.EMULATED,
}


@pytest.fixture(autouse=True)
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize("path", USED_KEYWORDS)
def test_used_names_and_keywords_exist_in_cupy(path):
    for module in ("cupy.cublas", "cupyx.scipy.linalg"):
        importlib.import_module(module)
    package, _, attribute_path = path.partition(".")
    attribute = operator.attrgetter(attribute_path)(importlib.import_module(package))
    if USED_KEYWORDS[path]:
        # Compiled functions and ufuncs give their signature in the docstring only.
        text = (
            inspect.signature(attribute)
            if inspect.isfunction(attribute)
            else attribute.__doc__
        )
        assert all(keyword in str(text) for keyword in USED_KEYWORDS[path])


def test_fake_constants_match_cupy(cupy):
    for path, value in fake_cupy.CONSTANTS.items():
        assert operator.attrgetter(path)(cupy.cuda) == value


@pytest.mark.parametrize("n_parts", [0, 1, 4])
def test_fast_math_uses_approximate_square_root(n_parts):
    source = build_cuda_source(
        kernels.Laplace().formula, np.dtype("f"), n_parts=n_parts
    )
    assert b"sqrt.approx" in compile_to_ptx(source, "--use_fast_math")
    assert b"sqrt.approx" not in compile_to_ptx(source)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "kernel",
    [
        *(
            kernel_type()
            for name, kernel_type in DISTANCE_KERNELS.items()
            if name in ("matern52", "laplacian", "thin_plate_spline", "multiquadric")
        ),
        kernels.Polynomial(coef0=-1),
        kernels.Polynomial(degree=2.5),
        kernels.Sigmoid(),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_cuda_source_compiles_with_nvrtc(kernel, dtype):
    source = build_cuda_source(kernel.formula, np.dtype(dtype), fused_shape=(5, 2))
    assert b"fused_product" in compile_to_ptx(source)


def compile_to_ptx(source, *options):
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    nvrtc.compileProgram(program, ["--gpu-architecture=compute_80", *options])
    return nvrtc.getPTX(program)


def test_missing_driver_falls_back_to_numpy_or_raises(rng, monkeypatch):
    if not CupyBackend().get_unavailable_reason():
        pytest.skip("this machine has a working GPU")
    monkeypatch.setattr(backend_choice, "_MIN_GPU_FLOPS", 0)
    X, y = make_regression_data(rng)
    assert EigenProRegressor().fit(X, y).backend_ == "numpy"
    with pytest.raises(RuntimeError, match="NVIDIA driver and CuPy"):
        EigenProRegressor(backend="cupy").fit(X, y)
