"""Self-test that compares a backend's routines with NumPy before their first use."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ..._arrays import FLOAT32, FLOAT64, Array, DType, HostArray
from .._formula import Formula, Points
from .._protocol import Backend
from .reduced_precision import FastMathPoints, Float16Points, SplitFloat16Points

_EUCLIDEAN = Formula("sqeuclidean", lambda t: np.exp(-np.sqrt(t)))
_CITYBLOCK = Formula("cityblock", lambda t: np.exp(-t))
_DOT = Formula("dot", lambda t: t * t)
_RELATIVE = Formula("relative", lambda t: 1 / (1 + t))

# Loose enough for TF32, which a user may have enabled.
_TOLERANCES = {FLOAT32: 2e-2, FLOAT64: 1e-9}
_REDUCED_PRECISION_TOLERANCES = {
    FastMathPoints: 3e-5,
    SplitFloat16Points: 3e-5,
    Float16Points: 3e-3,
}

type Comparison = tuple[str, Array, HostArray]


def run_self_test(backend: Backend) -> str | None:
    """Describe the first routine with an incorrect result, or return None."""
    for dtype, tolerance in _TOLERANCES.items():
        for compare in (
            _compare_kernels,
            _compare_factorizations,
            _compare_integer_operations,
        ):
            for name, actual, expected in compare(backend, dtype):
                if (
                    not (error := _compute_relative_error(backend, actual, expected))
                    <= tolerance
                ):
                    return (
                        f"self-test: {name} in {dtype.name} has relative error "
                        f"{error:.1g}, above {tolerance:.1g}"
                    )
    return None


def passes_self_test(backend: Backend, points_type: type[FastMathPoints]) -> bool:
    """Return whether kernels on ``points_type`` meet its error tolerance."""
    n_features = 77 if points_type.n_parts else 3
    return all(
        _compute_relative_error(backend, actual, expected)
        <= _REDUCED_PRECISION_TOLERANCES[points_type]
        for _, actual, expected in _compare_kernel(
            backend, _EUCLIDEAN, n_features, FLOAT32, points_type
        )
    )


def _compute_relative_error(
    backend: Backend, actual: Array, expected: HostArray
) -> float:
    return float(abs(backend.to_host(actual) - expected).max() / abs(expected).max())


def _compare_kernels(backend: Backend, dtype: DType) -> Iterator[Comparison]:
    # The feature counts cover both sides of each algorithm threshold.
    yield from _compare_kernel(backend, _EUCLIDEAN, 3, dtype)
    yield from _compare_kernel(backend, _EUCLIDEAN, 37, dtype)
    yield from _compare_kernel(backend, _CITYBLOCK, 19, dtype)
    yield from _compare_kernel(backend, _DOT, 5, dtype)
    yield from _compare_kernel(backend, _RELATIVE, 5, dtype)


def _compare_kernel(
    backend: Backend,
    formula: Formula,
    n_features: int,
    dtype: DType,
    points_type: type[FastMathPoints] | None = None,
) -> Iterator[Comparison]:
    rng = np.random.default_rng(0)
    # The sizes leave a thread block partly filled, and one pair causes cancellation.
    X = (rng.standard_normal((71, n_features)) / n_features**0.5).astype(dtype)
    X[-1] = X[0] + 1e-2 * X[-1]
    host = Points(X, (X * X).sum(axis=1))
    device = Points(backend.to_device(X), backend.to_device(host.norms))
    device = points_type.from_points(device, backend.xp) if points_type else device
    expected, actual = np.empty((67, 71), dtype), backend.xp.empty((67, 71), dtype)
    formula.evaluate(host[:67], host, expected)
    backend.evaluate(formula, device[:67], device, actual)
    yield f"{formula.pairing} kernel of {n_features} features", actual, expected
    if n_features == 3:
        coef = rng.standard_normal((71, 2)).astype(dtype)
        actual = backend.fused_product(
            formula, device[:67], device, backend.to_device(coef)
        )
        yield "fused product", actual, expected @ coef


def _compare_integer_operations(backend: Backend, dtype: DType) -> Iterator[Comparison]:
    """Compare the integer operations of partitioning and duplicate detection."""
    xp, to_device = backend.xp, backend.to_device
    words = np.random.default_rng(0).random((99, 2), dtype).view(np.uint32)
    multipliers = 2**63 + 2 * np.arange(words.shape[1], dtype=np.uint64) + 1
    is_equal = (
        backend.to_host(to_device(words) @ to_device(multipliers))
        == words @ multipliers
    )
    yield "integer product", is_equal, np.ones(len(words))
    bits = (words[:, 0] % 2).astype(np.uint8)
    yield (
        "cumulative sum",
        xp.cumsum(to_device(bits), dtype=bits.dtype),
        np.cumsum(1.0 * bits),
    )
    yield (
        "sort",
        xp.argsort(to_device(bits), kind="stable"),
        np.argsort(bits, kind="stable"),
    )


def _compare_factorizations(backend: Backend, dtype: DType) -> Iterator[Comparison]:
    to_device = backend.to_device
    size = 131  # large enough for the batched factorization to recurse
    draws = np.random.default_rng(0).standard_normal((2, size, size)) / size**0.5
    root, downdate = draws.astype(dtype)
    matrix = root @ root.T + np.eye(size, dtype=dtype)
    lower_sum = np.tril(matrix + downdate @ downdate.T)
    factor = backend.cholesky(to_device(lower_sum), to_device(downdate))
    forward_solution = backend.solve_triangular(factor, to_device(root))
    solution = backend.solve_triangular(factor, forward_solution, transpose=True)
    yield "Cholesky solve", solution, (expected := np.linalg.solve(matrix, root))
    with suppress(np.linalg.LinAlgError):
        factor = backend.cholesky(to_device(np.full_like(matrix, np.nan)))
        yield "rejection of NaN by Cholesky", factor, matrix
    # Only the second matrix is indefinite, so only it may be rejected.
    solve, indefinite_solve = backend.factor_stack(
        [to_device(lower_sum), to_device(lower_sum)],
        [to_device(downdate), to_device(4 * downdate)],
    )
    solution = solve(to_device(root)) if solve and not indefinite_solve else 0 * root
    yield "stacked Cholesky solve", solution, expected
    yield (
        "eigendecomposition",
        backend.eigh(to_device(matrix))[0],
        np.linalg.eigvalsh(matrix),
    )
