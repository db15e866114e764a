"""Distributed fits on a local Dask cluster."""

import os
import pickle
import signal
import threading
import time
from contextlib import contextmanager

import dask.array
import numpy as np
import pytest
from distributed import Client, LocalCluster, Security
from scipy import sparse
from sklearn.base import clone

from sklearn_eigenpro import EigenProClassifier, EigenProRegressor
from sklearn_eigenpro._solvers import block
from sklearn_eigenpro.backends import CupyBackend, DaskBackend, NumpyBackend
from sklearn_eigenpro.backends.dask import backend as dask_backend

from ..reference import (
    assert_close,
    compute_kernel_matrix,
    compute_residual,
    make_regression_data,
)

# A killed worker leaves its sockets to the garbage collector.
pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.usefixtures("two_blas_threads"),
]


@contextmanager
def start_local_client(**options):
    defaults = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    # Without a dashboard there is still an HTTP server, on a port that may be taken.
    defaults["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(**defaults, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client():
    with start_local_client(n_workers=2, memory_limit="900MB") as client:
        yield client


def wait_until(condition):
    return any(condition() or time.sleep(0.05) for _ in range(200))


def count_leaked_resources():
    return len(dask_backend._ACTORS) + sum(
        "eigenpro" in t.name for t in threading.enumerate()
    )


def make_regressor(backend, **parameters):
    defaults = {"solver": "block", "batch_size": 200, "subsample_size": 50}
    return EigenProRegressor(backend=backend, random_state=0, **defaults | parameters)


@pytest.mark.parametrize(
    ("solver", "array_type"),
    [
        ("block", dask.array.from_array),
        ("block", sparse.csr_array),
        ("eigenpro", np.asarray),
        ("chebyshev", np.asarray),
    ],
)
def test_distributed_iterates_match_local_fit(client, rng, solver, array_type):
    X, y = make_regression_data(rng, 701, outputs=2)
    parameters = {"solver": solver, "tol": 0, "max_iter": 2, "dtype": "float64"}
    distributed_model = make_regressor(
        DaskBackend(client, NumpyBackend()), **parameters
    ).fit(array_type(X), y)
    assert distributed_model.backend_ == "dask"
    assert_close(
        distributed_model.dual_coef_,
        make_regressor("numpy", **parameters).fit(array_type(X), y).dual_coef_,
        1e-8,
    )
    assert not any(client.run(count_leaked_resources).values())
    assert wait_until(lambda: not client.who_has())


@pytest.mark.parametrize(
    "workers", [None, pytest.param(CupyBackend(), marks=pytest.mark.gpu)]
)
def test_fit_meets_tol_and_predicts_without_cluster(client, rng, workers):
    if workers and workers.get_unavailable_reason():
        pytest.skip("no working GPU")
    X, y = make_regression_data(rng, 900, 70)
    model = clone(make_regressor(DaskBackend(client, workers), tol=1e-6)).fit(X, y)
    assert compute_residual(model, y) <= 1e-6
    loaded = pickle.loads(pickle.dumps(model))
    loaded.backend.address = "nowhere"  # predicting must not connect
    assert_close(loaded.predict(X), y - model.alpha_ * model.dual_coef_, 1e-5)


def test_nystrom_fit_matches_local_fit(client, rng):
    X, y = make_regression_data(rng, 2001)
    model = EigenProRegressor(n_centers=100, tol=1e-8, random_state=0)
    expected = model.fit(X, y).predict(X)
    assert_close(
        model.set_params(backend=DaskBackend(client)).fit(X, y).predict(X),
        expected,
        1e-6,
    )


def test_traffic_per_batch_is_independent_of_sample_count(client, rng, monkeypatch):
    sizes, original = [], dask_backend._DaskCluster.broadcast

    def record_broadcast(workers, method, *arguments):
        results = original(workers, method, *arguments)
        if method == "advance_sweep":
            sizes.append(len(pickle.dumps((arguments, results))))
        return results

    monkeypatch.setattr(dask_backend._DaskCluster, "broadcast", record_broadcast)
    max_sizes = []
    for n_samples in (600, 3000):
        make_regressor(DaskBackend(client), solver="sgd", tol=0, max_iter=1).fit(
            *make_regression_data(rng, n_samples)
        )
        max_sizes.append(max(sizes))
    assert max_sizes[1] < 1.05 * max_sizes[0]


@pytest.mark.parametrize("outputs", [None, 3])
def test_predict_on_dask_array_is_lazy(client, rng, outputs):
    X, y = make_regression_data(rng, outputs=outputs)
    labels = np.digitize(X[:, 0], [-1, 1] if outputs else [0]).astype(str)
    X_dask = dask.array.from_array(X, chunks=(70, 2))
    regression_model, classifier = (
        EigenProRegressor().fit(X, y),
        EigenProClassifier().fit(X, labels),
    )
    methods = (
        regression_model.predict,
        classifier.decision_function,
        classifier.predict,
        classifier.predict_proba,
        regression_model.predict_gradient,
        lambda samples: regression_model.predict(samples, return_std=True)[1],
        lambda samples: regression_model.predict_interval(samples, 0.5)[0],
    )
    pairs = [(method(X_dask), method(X)) for method in methods]
    regression_model.fit(X, -y)
    for lazy, expected in pairs:
        assert isinstance(lazy, dask.array.Array)
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        computed = client.compute(lazy).result()
        assert_close(computed.astype(float), expected.astype(float))


def test_workers_are_not_idle_during_session(client):
    scheduler = client.cluster.scheduler

    def get_idle_state():  # the state that idle_timeout and cluster.adapt read
        return client.sync(_query_idle_state, scheduler)

    with DaskBackend(client).session(1, 1):
        assert wait_until(lambda: get_idle_state() == (False, 0))
    assert wait_until(lambda: get_idle_state() == (True, 2))
    assert wait_until(lambda: not any(client.run(_count_running_tasks).values()))


def _count_running_tasks(dask_worker):
    return len(dask_worker.active_threads)


async def _query_idle_state(scheduler):
    return scheduler.check_idle() is not None, len(scheduler.workers_to_close(target=0))


def test_fit_scales_up_empty_adaptive_cluster(rng):
    X, y = make_regression_data(rng, 500)
    with start_local_client(n_workers=0, processes=False, protocol="tcp") as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="50ms", wait_count=4)
        assert make_regressor(DaskBackend(client), tol=1e-9).fit(X, y).converged_


def test_tls_credentials_are_used_and_never_saved(rng):
    X, y = make_regression_data(rng, 500)
    security = Security.temporary()
    with start_local_client(
        n_workers=1, processes=False, security=security, protocol="tls"
    ) as client:
        model = clone(make_regressor(DaskBackend(client))).fit(X, y)
    assert compute_residual(model, y) <= 1e-3
    assert b"PRIVATE KEY" not in pickle.dumps(model)


class MemoryProbe:
    def __init__(self, backend, rank):
        self.free_memory = backend.free_memory


def test_free_memory_respects_worker_memory_limit(client):
    with DaskBackend(client).session(1, 1) as session:
        session.cluster.place(MemoryProbe)
        assert max(session.cluster.broadcast("free_memory")) < 540e6
    assert client.submit(NumpyBackend().free_memory).result() < 540e6


def test_kernel_os_error_is_not_reported_as_lost_worker(client, rng):
    def fail_on_worker(X, Z, client_pid=os.getpid()):  # noqa: B008
        if os.getpid() != client_pid:
            raise FileNotFoundError("no table of similarities")
        return compute_kernel_matrix(X, Z)

    with pytest.raises(FileNotFoundError, match="no table"):
        make_regressor(DaskBackend(client), kernel=fail_on_worker).fit(
            *make_regression_data(rng, 600)
        )


def test_warm_start_resumes_after_worker_is_killed(client, rng, monkeypatch):
    X, y = make_regression_data(rng, 900)
    worker_pid = next(iter(client.run(os.getpid).values()))
    epochs, original = [], block.BlockSolver._run_sweep

    def kill_worker_in_third_epoch(*arguments):
        epochs.append(None)
        if len(epochs) == 3:
            os.kill(worker_pid, signal.SIGKILL)
        return original(*arguments)

    monkeypatch.setattr(block.BlockSolver, "_run_sweep", kill_worker_in_third_epoch)
    model = make_regressor(DaskBackend(client), tol=1e-5)
    with pytest.raises(ConnectionError, match="warm_start=True"):
        model.fit(X, y)
    client.wait_for_workers(2, timeout=60)
    assert not any(client.run(count_leaked_resources).values())
    resumed = model.set_params(warm_start=True).fit(X, y).history_["residual"]
    assert resumed[0] < make_regressor("numpy").fit(X, y).history_["residual"][1]
    assert compute_residual(model, y) <= 1e-5


def test_workers_solve_the_leaves_of_a_local_model(client, rng):
    X, y = make_regression_data(rng, 600, 4)
    local, remote = (
        EigenProRegressor(n_neighbors=50, random_state=0, backend=each).fit(X, y)
        for each in ("numpy", DaskBackend(client))
    )
    assert remote.backend_ == "dask"
    assert_close(remote.predict(X + 0.1), local.predict(X + 0.1), 1e-4)
