"""The CUDA source, compiled as C++ and run on CPU threads.

``fake_cupy`` only reproduces each kernel's intended result. These tests check the
kernels' indexing, barriers and warp shuffles without a GPU.
"""

import ctypes
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from sklearn_eigenpro import kernels
from sklearn_eigenpro.backends import CupyBackend
from sklearn_eigenpro.backends.cuda import reduced_precision

from ..reference import assert_close, compute_kernel_matrix
from .test_operations import DTYPES, compute_tile, embed_points

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)

HEADER = Path(__file__).with_name("cuda_on_cpu.h")


@pytest.fixture
def emulated_backend(fake_device, tmp_path):
    class CompiledModule:
        def __init__(self, code, options):
            self._code = code

        def get_function(self, name):
            library = tmp_path / f"{name}{hash(self._code)}.so"
            command = [
                "g++",
                "-std=c++20",
                "-shared",
                "-fPIC",
                "-pthread",
                "-xc++",
                "-",
            ]
            source = f'#include "{HEADER}"\n{self._code}\nEXPORT({name})'
            subprocess.run(
                [*command, "-o", library], input=source, text=True, check=True
            )
            entry_point = ctypes.CDLL(str(library))[f"launch_{name}"]

            def launch_kernel(grid, block, arguments):
                values = [
                    np.array(a if np.isscalar(a) else np.uintp(a._data.ctypes.data))
                    for a in arguments
                ]
                pointers = np.array([value.ctypes.data for value in values], np.uintp)
                entry_point(*(*grid, 1)[:2], pointers.ctypes)

            return launch_kernel

    backend = CupyBackend()
    backend.xp.RawModule = CompiledModule
    return backend


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("laplace", (5, 1100, 70), DTYPES[0]),
        ("laplace", (5, 140, 70), DTYPES[1]),
        ("laplace", (70, 131, 3), DTYPES[0]),
        ("laplacian", (65, 64, 37), DTYPES[1]),
    ],
)
def test_distance_tiles_match_reference(emulated_backend, rng, name, shape, dtype):
    height, width, features = shape
    X, Z = (
        rng.standard_normal((height, features)),
        rng.standard_normal((width, features)),
    )
    Z[:5], Z[5:9], Z[-5:] = X[:5], X[0] + 1e-3 * Z[5:9], X[:5] + 1e-4
    kernel = getattr(kernels, name.title())(8.0)
    assert_close(
        compute_tile(kernel, X, Z, dtype, emulated_backend),
        compute_kernel_matrix(X, Z, name, 8.0),
    )


@pytest.mark.parametrize(
    ("points_type", "tolerance"),
    [
        (reduced_precision.SplitFloat16Points, 1e-6),
        (reduced_precision.Float16Points, 3e-4),
    ],
)
def test_float16_tiles_are_accurate_for_close_pairs(
    emulated_backend, rng, points_type, tolerance
):
    X = rng.standard_normal((9, 70)) * np.geomspace(1e-7, 1, 70)
    X[5:] = X[:4] + 1e-3 * X[5:]
    kernel, out = kernels.Laplace(3.0), emulated_backend.xp.empty((9, 9), DTYPES[0])
    points = points_type.from_points(
        embed_points(kernel, X, DTYPES[0], emulated_backend), emulated_backend.xp
    )
    emulated_backend.evaluate(kernel.formula, points, points, out)
    assert_close(out.get(), compute_kernel_matrix(X, X, "laplace", 3.0), tolerance)


def test_inner_product_tiles_match_reference(emulated_backend, rng):
    X, Z = rng.random((3, 4)), rng.random((300, 4))
    actual = compute_tile(
        kernels.Polynomial(degree=2.5), X, Z, DTYPES[0], emulated_backend
    )
    assert_close(actual, (X @ Z.T + 1) ** 2.5)
    X[0] = Z[0] = 0
    kernel = kernels.Tanimoto()
    assert_close(compute_tile(kernel, X, Z, DTYPES[0], emulated_backend), kernel(X, Z))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((530, 600, 5, 3), DTYPES[0]), ((1, 1, 1, 1), DTYPES[1])]
)
def test_fused_product_matches_dense_product(emulated_backend, rng, shape, dtype):
    height, width, features, outputs = shape
    X, Z = rng.random((height, features)), rng.random((width, features))
    coef, kernel = rng.random((width, outputs)), kernels.Matern32(2.0)
    points = (
        embed_points(kernel, samples, dtype, emulated_backend) for samples in (X, Z)
    )
    actual = emulated_backend.fused_product(
        kernel.formula, *points, emulated_backend.to_device(coef.astype(dtype))
    )
    assert_close(
        actual.get().astype(dtype), compute_kernel_matrix(X, Z, "matern32", 2.0) @ coef
    )
