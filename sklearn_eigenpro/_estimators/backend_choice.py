"""Turns the ``backend`` parameter into a backend."""

import warnings
from functools import cache
from typing import Any

from scipy import sparse

from .._arrays import InputMatrix
from ..backends import Backend, CupyBackend, DaskBackend, NumpyBackend, is_device_array
from .parameters import build_parameter_error, is_among

# Below this, the CPU is done before CUDA has started.
_MIN_GPU_FLOPS = 2 * 10**10
_TREE_FEATURES = 3  # with so few, the CPU has a tree and does far less work

_INSTALL_COMMAND = 'pip install "cupy-cuda12x[ctk]", or cupy-cuda13x[ctk] for CUDA 13'


def choose_backend(
    backend: Any, X: InputMatrix, sample_count: int, is_native: bool, is_fitting: bool
) -> Backend:
    """Return the backend for the kernel of ``X`` against ``sample_count`` samples.

    ``is_native`` says whether a GPU can evaluate the kernel. A fitted model needs no
    cluster, and falls back to the CPU if the GPU is unavailable.
    """
    if is_among(backend, ("auto",)):
        flops = X.shape[0] * sample_count * (2 * X.shape[1] + 200)
        is_supported = (
            is_native and not sparse.issparse(X) and X.shape[1] > _TREE_FEATURES
        )
        is_faster = is_supported and flops >= _MIN_GPU_FLOPS
        if is_faster or is_device_array(X):
            if not (reason := CupyBackend().get_unavailable_reason()):
                return CupyBackend()
            _warn_cupy_unavailable(reason)
        return NumpyBackend()
    if is_among(backend, ("numpy",)) or (
        isinstance(backend, DaskBackend) and not is_fitting
    ):
        return NumpyBackend()
    if is_among(backend, ("cupy",)):
        backend = CupyBackend()
    if isinstance(backend, CupyBackend) and (
        reason := backend.get_unavailable_reason()
    ):
        if not is_fitting:
            return NumpyBackend()
        raise RuntimeError(
            f'backend="cupy" cannot run here ({reason}). It needs an NVIDIA driver '
            f"and CuPy: {_INSTALL_COMMAND}. "
            'backend="auto" uses the CPU where they are missing.'
        )
    if not isinstance(backend, Backend):
        raise build_parameter_error(
            "backend", backend, "'auto', 'numpy', 'cupy' or a backends.Backend object"
        )
    return backend


@cache
def _warn_cupy_unavailable(reason: str) -> None:
    """Warn once per process, unless CuPy is not installed."""
    if not reason.startswith("ModuleNotFoundError"):
        warnings.warn(
            f'CuPy is installed but cannot run ({reason}), so backend="auto" uses the '
            f"CPU. Check the NVIDIA driver and CUDA libraries ({_INSTALL_COMMAND}), "
            'or set backend="numpy".',
            stacklevel=2,
        )
