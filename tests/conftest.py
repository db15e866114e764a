"""Shared fixtures: seeds, thread limits and parametrization over backends."""

import os
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import ThreadpoolController

from sklearn_eigenpro._selection import joint_learning, metric_learning
from sklearn_eigenpro._selection.metric_optimizer import MetricOptimizer
from sklearn_eigenpro.backends import CupyBackend, NumpyBackend
from sklearn_eigenpro.backends.cpu import backend as cpu
from sklearn_eigenpro.backends.cuda import backend as cuda

from . import fake_cupy
from .resources import GPU

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

THREAD_POOLS = ThreadpoolController()  # finding the libraries is slow


def pytest_configure():
    """Make the worker processes' idle threads sleep, so that they do not contend."""
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(autouse=True)
def global_seed():
    """Seed NumPy's global state, which estimators use if random_state is None."""
    np.random.seed(0)  # noqa: NPY002


@pytest.fixture(autouse=True, scope="session")
def single_threaded_blas():
    """Limit BLAS to one thread, so that parallel test processes do not contend."""
    with THREAD_POOLS.limit(limits=1, user_api="blas"):
        yield


@pytest.fixture
def two_blas_threads():
    with THREAD_POOLS.limit(limits=2, user_api="blas"):
        yield


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def fake_device(monkeypatch):
    """Replace CuPy with ``fake_cupy``, and return the fake device's counters."""
    for name, module in fake_cupy.create_modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    # The self-test is tested separately, and would inflate the counters.
    monkeypatch.setattr(cuda, "run_self_test", lambda backend: None)
    monkeypatch.setattr(cuda, "passes_self_test", lambda backend, points_type: True)
    return fake_cupy.device


@pytest.fixture
def threaded(monkeypatch, two_blas_threads):
    """Run even small jobs on the thread pool."""
    monkeypatch.setattr(cpu, "_MIN_THREADED_FLOPS", 0)
    monkeypatch.setattr(cpu, "_MIN_SESSION_ENTRIES", 0)


@pytest.fixture
def small_learning_batches(monkeypatch):
    """Learn metrics on batches of 120 samples, whose cost is cubic in their size."""
    monkeypatch.setattr(joint_learning, "_MIN_BATCH_SIZE", 120)
    monkeypatch.setattr(joint_learning, "_MAX_BATCH_SIZE", 120)
    for stage, schedule in metric_learning._SCHEDULES.items():
        monkeypatch.setitem(
            metric_learning._SCHEDULES, stage, schedule._replace(batch_size=120)
        )


@pytest.fixture
def few_learning_steps(monkeypatch):
    """Take a tenth of each stage's steps, for tests that need no accurate metric."""
    original = MetricOptimizer.optimize_state

    def optimize_state(optimizer, start, indices, schedule, seed):
        schedule = schedule._replace(step_count=schedule.step_count // 10 + 1)
        return original(optimizer, start, indices, schedule, seed)

    monkeypatch.setattr(MetricOptimizer, "optimize_state", optimize_state)


@pytest.fixture(params=["numpy", "numba", "fake", GPU])
def backend(request, monkeypatch):
    """Each backend: NumPy, Numba, the fake CuPy and a real GPU."""
    return _create_backend(request, monkeypatch)


@pytest.fixture(params=["fake", GPU])
def cupy_backend(request, monkeypatch):
    return _create_backend(request, monkeypatch)


def _create_backend(request, monkeypatch):
    if request.param == "numba":
        request.getfixturevalue("threaded")
        monkeypatch.setattr(cpu, "_MIN_COMPILED_ENTRIES", 0)
    elif request.param == "fake":
        request.getfixturevalue("fake_device")
    elif request.param == "gpu" and (reason := CupyBackend().get_unavailable_reason()):
        pytest.skip(f"no working GPU ({reason})")
    return NumpyBackend() if request.param in ("numpy", "numba") else CupyBackend()
