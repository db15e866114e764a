"""Every operator implementation matches the dense matrix, and suits every solver."""

from itertools import islice

import numpy as np
import pytest

from sklearn_eigenpro import kernels
from sklearn_eigenpro._operator import (
    DOUBLE,
    SINGLE,
    Budget,
    DiagonalRegularizer,
    Operator,
    Projection,
    Workload,
    build_operator,
    choose_implementation,
    triangular,
)
from sklearn_eigenpro._solvers import SOLVERS, SolverOptions, solve
from sklearn_eigenpro._solvers.block import BlockSolver
from sklearn_eigenpro._solvers.direct import CholeskySolver
from sklearn_eigenpro.backends import NumpyBackend

from ..reference import assert_close, compute_kernel_matrix


class DenseOperator(Operator):
    def __init__(self, K, ridge):
        super().__init__(Budget(NumpyBackend(), 10**9), DOUBLE, ridge)
        self.K = K

    def compute_kernel_block(self, rows, columns):
        return self.K[np.ix_(rows, columns)]


@pytest.fixture(
    params=[
        "minimal",
        "streamed",
        "in_memory",
        "cached",
        "triangular",
        "single",
        "centered",
        "detrended_cached",
    ]
)
def system(request, rng, monkeypatch):
    """Return an operator, and the dense matrix that it represents."""
    X, weights = rng.standard_normal((300, 70)), rng.uniform(0.5, 2, 300)
    K, ridge = (
        compute_kernel_matrix(X, X, bandwidth=5),
        DiagonalRegularizer(1.0, weights),
    )
    budget = Budget(NumpyBackend(), 10**9)
    operator = build_operator(kernels.Laplace(5.0), X, np.arange(300), ridge, budget)
    if term_count := {"centered": 1, "detrended_cached": 3}.get(request.param):
        basis = np.column_stack([np.ones(300), X])[:, :term_count]
        operator, K = project_out(operator, basis), project_densely(K, basis, weights)
    match request.param:
        case "minimal":
            operator = DenseOperator(K, ridge)
        case "in_memory":
            operator = choose_implementation(operator, Workload())
        case "cached" | "detrended_cached":
            operator = choose_implementation(operator, Workload(reserved_bytes=0))
            assert operator.estimate_cost(1).flops_per_entry < 130
        case "triangular":
            monkeypatch.setattr(triangular, "_PANEL_HEIGHT", 70)
            operator = triangular.TriangularCacheOperator(operator, budget)
        case "single":
            operator = choose_implementation(
                operator.with_precision(SINGLE), Workload()
            )
    return operator, K + np.diag(1 / weights)


def project_out(operator, basis):
    projection = Projection.from_basis(basis, operator.ridge.weights, operator.backend)
    return projection.project_operator(operator)


def project_densely(K, basis, weights):
    """Return ΠKΠᵀ, with its null space raised to the mean eigenvalue."""
    hat = basis @ np.linalg.solve(basis.T * weights @ basis, basis.T)
    projector = np.eye(len(K)) - hat * weights
    K = projector @ K @ projector.T
    return K + weights @ K.diagonal() / len(K) * hat


@pytest.mark.parametrize("solver", ["direct", "block", "tree"])
def test_projected_operator_solves_the_bordered_system(rng, solver):
    X, weights = rng.random((700, 2)), rng.uniform(0.5, 2, 700)
    basis, y = np.column_stack([np.ones(700), X]), np.sin(5 * X) + 3 * X[:, :1]
    y -= basis @ np.linalg.solve(basis.T * weights @ basis, basis.T * weights @ y)
    A = compute_kernel_matrix(X, X) + np.diag(0.01 / weights)
    bordered = np.block([[A, basis], [basis.T, np.zeros((3, 3))]])
    expected = np.linalg.solve(bordered, np.vstack([y, np.zeros((3, 2))]))

    with NumpyBackend().session(2**40, 2) as backend:
        ridge, budget = DiagonalRegularizer(0.01, weights), Budget(backend, 10**9)
        operator = project_out(
            build_operator(kernels.Laplace(), X, np.arange(700), ridge, budget), basis
        )
        states = islice(
            solve(operator, y, SolverOptions(solver, tol=1e-9, rng=rng)), 99
        )
        state = next(each for each in states if each.status == "converged")
    assert state.info.solver == solver
    assert_close(np.vstack([state.coef, state.trend_coef]), expected, 1e-5)


def test_blocks_products_and_sweeps_match_the_dense_matrix(system, rng):
    operator, A = system
    tolerance = 1e-5 if operator.precision == SINGLE else 1e-10
    order, coef = rng.permutation(300), rng.standard_normal((300, 2))
    i, j = np.sort(order[:40]), np.sort(order[30:90])
    for actual, expected in [
        (operator.diagonal, A.diagonal()),
        (operator.compute_block(i, j), A[np.ix_(i, j)]),
        (operator.compute_principal_block(i, mirror=True), A[np.ix_(i, i)]),
        (operator.matvec(coef), A @ coef),
        (operator.matvec(coef, i), A[i] @ coef),
        (operator.matvec(coef[j], None, j), A[:, j] @ coef[j]),
        (operator.matvec(coef[i], i, i), A[np.ix_(i, i)] @ coef[i]),
    ]:
        assert_close(actual, expected, tolerance)

    sweep, A = operator.start_sweep(order, 2, 100), A[np.ix_(order, order)]
    batch = np.arange(300) // 100
    lower_products = []
    for batch_index in range(3):
        lower_products.append(sweep.lower_matvec(100))
        sweep.record_step(coef[batch == batch_index].astype(operator.dtype))
    assert_close(
        np.vstack(lower_products), A * (batch < batch[:, None]) @ coef, tolerance
    )
    assert_close(sweep.upper_matvec(), A * (batch > batch[:, None]) @ coef, tolerance)


@pytest.mark.parametrize("solver", sorted(set(SOLVERS) - {"tree"}))
def test_every_solver_recovers_known_solution(system, rng, solver):
    operator, A = system
    true_coef = rng.standard_normal((300, 2))
    options = SolverOptions(solver, tol=1e-8, condition_number=30, rng=rng)
    epochs = islice(solve(operator.with_precision(DOUBLE), A @ true_coef, options), 500)
    solution = next(epoch for epoch in epochs if epoch.status == "converged")
    assert_close(solution.coef, operator.recover_solution(true_coef)[0], 1e-5)


@pytest.mark.parametrize("solver_type", [BlockSolver, CholeskySolver])
def test_solver_instance_is_reusable_for_new_right_hand_sides(system, rng, solver_type):
    operator, A = system
    solver = solver_type(operator, SolverOptions(rng=rng), 1)
    for true_coef in rng.standard_normal((2, 300, 1)):
        step, coef = solver.create_stepper(), 0 * true_coef
        for _ in range(8):
            coef += step(A @ (true_coef - coef)).direction
        assert_close(coef, true_coef, 1e-5)


def test_triangular_cache_multiplies_across_chunks(rng):
    X, ridge = rng.standard_normal((2101, 3)), DiagonalRegularizer(1.0, np.ones(2101))
    operator = build_operator(
        kernels.Laplace(), X, np.arange(2101), ridge, Budget(NumpyBackend(), 10**9)
    ).to_memory()
    assert_close(
        triangular.TriangularCacheOperator(operator, operator.budget).matvec(X),
        operator.matvec(X),
    )
