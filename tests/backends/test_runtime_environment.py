"""Memory limits, BLAS threading, forks, a disabled JIT and a corrupt Numba cache."""

import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import joblib
import numba
import psutil
import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

import sklearn_eigenpro
from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro.backends import NumpyBackend, _memory
from sklearn_eigenpro.backends.cpu import threads
from sklearn_eigenpro.backends.cpu.jit import compile_loop

from ..reference import compute_residual, make_regression_data
from ..resources import assert_peak_below, get_blas_thread_counts

pytestmark = pytest.mark.usefixtures("two_blas_threads")


def run_script(script, **environment):
    preamble = "import numpy as np; from sklearn_eigenpro import EigenProRegressor\n"
    subprocess.run(
        [
            sys.executable,
            "-Werror",
            "-Wignore:CuPy is installed",
            "-c",
            preamble + script,
        ],
        cwd=Path(sklearn_eigenpro.__file__).parents[1],
        env=os.environ | environment,
        check=True,
    )


def test_auto_max_memory_stays_within_available_memory(rng, monkeypatch):
    X, y = make_regression_data(rng, 2500, 60)  # storing its kernel would take 25 MB
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(available=2e7)
    )
    model = EigenProRegressor()
    assert_peak_below(2e7, lambda: model.fit(X, y))
    assert compute_residual(model, y) <= 1e-3


@pytest.mark.parametrize(
    ("line", "directory", "names"),
    [
        ("0::/pod/box", "pod", "memory.max memory.current inactive_file"),
        ("0::/unmounted", "", "memory.max memory.current inactive_file"),
        (
            "4:memory:/box",
            "memory/box",
            "memory.limit_in_bytes memory.usage_in_bytes total_inactive_file",
        ),
    ],
)
def test_free_memory_respects_cgroup_limit(
    tmp_path, monkeypatch, line, directory, names
):
    limit_file, usage_file, cache_key = names.split()
    cgroup = tmp_path / directory
    (cgroup / "box").mkdir(parents=True)
    (cgroup / "box" / "memory.max").write_text("max\n")
    (cgroup / limit_file).write_text("500000000\n")
    (cgroup / usage_file).write_text("450000000\n")
    (cgroup / "memory.stat").write_text(f"anon 1\n{cache_key} 50000000\n")
    (tmp_path / "cgroup").write_text(f"2:cpu:/\n{line}\n")
    monkeypatch.setattr(_memory, "_PROC_CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(_memory, "_CGROUP_ROOT", tmp_path)
    assert 8e7 < NumpyBackend().free_memory() <= 1e8


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_fit_respects_address_space_limit():
    run_script("""
import psutil, resource
X = np.random.default_rng(0).random((11000, 100), np.float32)  # a 484 MB kernel
EigenProRegressor().fit(X[:900], X[:900, 0])
limit = psutil.Process().memory_info().vms + 450 * 10**6
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
assert EigenProRegressor(tol=0.1).fit(X, X[:, 0]).converged_
""")


def test_joblib_workers_count_their_siblings():
    assert _memory.count_sibling_processes() == 1
    tasks = [joblib.delayed(_memory.count_sibling_processes)()] * 2
    assert min(joblib.Parallel(2)(tasks)) >= 2


class ThreadLocalBlas(threading.local):
    """A fake BLAS whose thread limit is thread-local, like MKL's."""

    user_api = internal_api = prefix = filepath = "blas"
    num_threads = 3

    def set_num_threads(self, count):
        self.num_threads = count

    def info(self, *_, **__):
        names = ("user_api", "prefix", "filepath", "num_threads")
        return {name: getattr(self, name) for name in names}


def patch_blas_libraries(monkeypatch, *libraries):
    controller = ThreadpoolController()
    controller.lib_controllers = list(libraries)
    monkeypatch.setattr(threads, "_get_blas_controller", lambda: controller)


def test_thread_local_blas_limit_applies_to_all_pool_threads(monkeypatch):
    library, observed = ThreadLocalBlas(), []
    patch_blas_libraries(monkeypatch, library)

    def run_job():
        with NumpyBackend().session(10**9, 1) as session:
            in_pool = set(session.map(lambda _: library.num_threads, range(50)))
            observed.append((session.hardware.workers, library.num_threads, in_pool))
        observed.append(library.num_threads)

    with NumpyBackend().session(10**9, 1):
        overlapping = threading.Thread(target=run_job)
        overlapping.start()
        overlapping.join()
    assert observed == [(3, 1, {1}), 3]
    assert library.num_threads == 3


@pytest.mark.parametrize("requested", ["", "5"])
def test_undetected_blas_uses_default_thread_count(monkeypatch, requested):
    patch_blas_libraries(monkeypatch)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", requested)
    with NumpyBackend().session(10**9, 1) as session:
        assert session.hardware.workers == int(requested or joblib.cpu_count())


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_fork_during_fit_restores_blas_threads_in_child():
    started, forked = threading.Event(), threading.Event()

    def run_job():
        with NumpyBackend().session(10**9, 1):
            started.set()
            forked.wait(60)

    before, job_thread = get_blas_thread_counts(), threading.Thread(target=run_job)
    job_thread.start()
    started.wait(60)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        forked.set()
        assert pool.apply_async(get_blas_thread_counts).get(60) == before
    job_thread.join()


@pytest.mark.parametrize("limit", [1, 2])
def test_pool_size_equals_blas_thread_limit(limit):
    with threadpool_limits(limit), NumpyBackend().session(10**9, 1) as session:
        assert session.hardware.workers == limit
        assert set(session.map(lambda _: max(get_blas_thread_counts()), range(9))) == {
            1
        }
        assert set(get_blas_thread_counts()) == {1}


def test_limit_owned_by_another_thread_causes_no_oversubscription():
    def count_threads():
        with NumpyBackend().session(10**9, 1) as session:
            return session.hardware.workers * max(get_blas_thread_counts())

    with threadpool_limits(2), ThreadPoolExecutor(1) as pool:
        assert pool.submit(count_threads).result() == 2


def test_fit_succeeds_with_jit_disabled():
    script = "X = np.random.rand(6500, 2); EigenProRegressor(tol=0.1).fit(X, X[:, 0])"
    run_script(script, NUMBA_DISABLE_JIT="1")


def test_corrupt_numba_cache_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def is_cache_hit():
        compiled = compile_loop(lambda x: x * x, (numba.int64,))
        assert compiled(3) == 9
        return bool(compiled.stats.cache_hits)

    assert not is_cache_hit()
    for pattern, content in [("*.nbi", b""), ("*.nbc", b"corrupt")]:
        (file,) = tmp_path.rglob(pattern)
        file.write_bytes(content)
        assert not is_cache_hit()
        assert is_cache_hit()
