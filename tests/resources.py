"""Helpers that measure memory and threads, and that choose or limit backends."""

import tracemalloc
from contextlib import contextmanager
from dataclasses import replace

import pytest
from threadpoolctl import threadpool_info

from sklearn_eigenpro.backends import NumpyBackend

GPU = pytest.param("gpu", marks=pytest.mark.gpu)

# For tests over many kernels or containers. Numba compiles each loop again for each
# kernel, and its loops and profiles are already tested in test_operations.
without_numba = pytest.mark.parametrize(
    "backend", ["numpy", "fake", GPU], indirect=True
)


class SmallLimitsBackend(NumpyBackend):
    """A CPU backend with ``direct_rows=100`` that records Cholesky factorizations."""

    def __init__(self, memory=2**31):
        self.memory = memory
        self.factorizations = []

    @contextmanager
    def session(self, entries, features):
        with super().session(entries, features) as session:
            session.hardware = replace(
                session.hardware, direct_rows=100, default_memory=self.memory
            )
            cholesky = session.cholesky

            def record_cholesky(matrix, downdate=None):
                self.factorizations.append((len(matrix), matrix.dtype.name))
                return cholesky(matrix, downdate)

            session.cholesky = record_cholesky
            yield session

    def get_factored_dtypes(self, rows):
        """Return the dtype name of each factored matrix of order ``rows``."""
        return [dtype for size, dtype in self.factorizations if size == rows]


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_peak_below(limit, function):
    """Assert a peak below ``limit`` bytes. Retry once, as a first call may compile."""
    assert measure_peak_bytes(function) < limit or measure_peak_bytes(function) < limit


def get_blas_thread_counts():
    libraries = threadpool_info()
    return [info["num_threads"] for info in libraries if info["user_api"] == "blas"]
