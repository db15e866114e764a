"""The half-kernel sweep gives the iterates of a plain mini-batch loop."""

from functools import partial

import numpy as np
import pytest

from sklearn_eigenpro import EigenProRegressor
from sklearn_eigenpro._linalg.partition import (
    partition_by_random_projection,
    project_on_anchor_axes,
)
from sklearn_eigenpro._operator import KernelContext, factory
from sklearn_eigenpro._solvers import block, gradient
from sklearn_eigenpro.backends import NumpyBackend

from ..reference import assert_close, compute_kernel_matrix, make_regression_data


@pytest.fixture
def sweeps(monkeypatch):
    """Record the preconditioner and the batches of every epoch."""
    records, original = [], gradient.run_sweep

    def record_sweep(operator, preconditioner, partition, *arguments):
        batches = list(map(operator.backend.to_host, partition.batches))
        records.append((preconditioner, batches))
        return original(operator, preconditioner, partition, *arguments)

    monkeypatch.setattr(gradient, "run_sweep", record_sweep)
    monkeypatch.setattr(block, "run_sweep", record_sweep)
    return records


@pytest.fixture(params=["panels cached", "panels recomputed", "kernel cached"])
def max_memory(request, monkeypatch):
    cost = 1 if request.param == "kernel cached" else 10**9
    monkeypatch.setattr(factory, "LOOKUP_FLOPS", cost)
    return "800kB" if request.param == "panels recomputed" else "auto"


def fit_regressor(X, y, solver, epochs, **parameters):
    return EigenProRegressor(
        bandwidth=2.0,
        alpha=0.1,
        fit_intercept=False,
        solver=solver,
        tol=0,
        max_iter=epochs,
        dtype="float64",
        random_state=0,
        **{"batch_size": 47, "subsample_size": 30, "n_components": 9} | parameters,
    ).fit(X, y)


@pytest.mark.parametrize("solver", ["sgd", "eigenpro"])
def test_gradient_steps_match_minibatch_loop(backend, rng, sweeps, max_memory, solver):
    X, y = make_regression_data(rng, 900, outputs=2)
    model = fit_regressor(X, y, solver, 3, max_memory=max_memory, backend=backend)
    A = compute_kernel_matrix(X, X, bandwidth=2.0) + 0.1 * np.eye(900)
    coef = np.zeros_like(y)
    assert len(sweeps) == 3
    for preconditioner, partition in sweeps:
        S, identity = preconditioner.subsample, np.eye(preconditioner.rank)
        W = backend.to_host(preconditioner.factor_matvec(backend.to_device(identity)))
        assert sorted(np.concatenate(partition)) == list(range(900))
        for B in partition:
            step = model.learning_rate_ / 1.1 * (y[B] - A[B] @ coef)
            coef[B] += step
            coef[S] -= W @ (A[np.ix_(B, S)] @ W).T @ step
    assert_close(model.dual_coef_, coef)


def test_block_steps_match_exact_block_solves(backend, rng, sweeps, max_memory):
    X, y = make_regression_data(rng, 900)
    model = fit_regressor(X, y, "block", 1, max_memory=max_memory, backend=backend)
    A = compute_kernel_matrix(X, X, bandwidth=2.0) + 0.1 * np.eye(900)
    ((preconditioner, partition),) = sweeps
    coef = np.zeros(900)
    for B in partition:  # each step solves exactly on the batch and the subsample
        rows = np.concatenate([preconditioner.subsample, B])
        coef[rows] += np.linalg.solve(A[np.ix_(rows, rows)], y[rows] - A[rows] @ coef)
    best_length = coef @ y / (coef @ A @ coef)
    assert_close(model.dual_coef_, best_length * coef, 1e-8)


@pytest.mark.parametrize("solver", ["block", "sgd"])
def test_epoch_evaluates_half_the_kernel(rng, monkeypatch, solver):
    X, y = make_regression_data(rng, 1500)
    entries, original = [], KernelContext.evaluate

    def count_entries(context, left, right, out):
        entries.append(out.size)
        original(context, left, right, out)

    monkeypatch.setattr(KernelContext, "evaluate", count_entries)
    totals = []
    for epochs in (1, 2):
        entries.clear()
        fit_regressor(X, y, solver, epochs)
        totals.append(sum(entries))
    assert 0.45 < (totals[1] - totals[0]) / 1500**2 < 0.55


@pytest.mark.parametrize("features", [1, 2])
def test_partitions_are_balanced_compact_and_randomized(rng, features):
    X, rows, host = rng.random((2000, features)), np.arange(2000), NumpyBackend()

    def draw_partition():
        return partition_by_random_projection(
            rows, 100, partial(project_on_anchor_axes, X, host), host, rng
        ).batches

    first, second = draw_partition(), draw_partition()
    assert sorted(np.concatenate(first)) == list(rows)
    assert len(first[-1]) <= len(first[0]) <= 100
    assert len(set(map(len, first[:-1]))) == 1
    assert (
        np.mean([X[leaf].var(axis=0).sum() for leaf in first]) < X.var(axis=0).sum() / 8
    )
    assert not {tuple(leaf) for leaf in first} & {tuple(leaf) for leaf in second}
