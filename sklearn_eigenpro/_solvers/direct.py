"""The direct solvers: one factorization of the whole matrix."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import numpy as np

from .._arrays import FLOAT64, Array, DType
from .._linalg import CholeskyFactor, WeightedEigendecomposition
from .._operator import DOUBLE, Operator
from ..backends import Hardware
from .base import Solver, estimate_output_bytes
from .records import SolverInfo, SolverOptions, Stepper, Update, require_finite


class _DirectSolver(Solver):
    """Its products are in float64, so further steps are iterative refinement."""

    is_direct = True
    _matrix_description: ClassVar[str] = "matrix"
    _solve: Callable[[Array], Array]
    _matvec: Callable[[Array], Array]

    @staticmethod
    @abstractmethod
    def count_matrices(hardware: Hardware) -> float:
        """Return the peak memory, in matrices of the size of A."""

    @classmethod
    def estimate_bytes(cls, operator: Operator, output_count: int, dtype: DType) -> int:
        n, budget = len(operator), operator.budget
        # Samples that are otherwise streamed have to be loaded all at once.
        samples = n * operator.row_bytes * dtype.itemsize // 8 * budget.is_streaming
        matrices = int(
            cls.count_matrices(operator.backend.hardware) * dtype.itemsize * n**2
        )
        return (
            samples
            + matrices
            + estimate_output_bytes(n, output_count, is_iterative=False)
        )

    @classmethod
    def prepare_operator(
        cls, operator: Operator, options: SolverOptions, output_count: int
    ) -> Operator:
        operator.budget.require_bytes(
            cls.estimate_bytes(operator, output_count, operator.dtype),
            f"A direct solve of this {cls._matrix_description} of "
            f"{len(operator):,} rows",
            'Use solver="block"',
        )
        return operator

    def create_stepper(self) -> Stepper:
        def compute_update(residual: Array) -> Update:
            direction = self._solve(residual).astype(FLOAT64, copy=False)
            return Update(direction, self._matvec(direction))

        return compute_update


class CholeskySolver(_DirectSolver):
    """Factors the matrix in place."""

    has_fast_convergence = True

    def __init__(
        self, operator: Operator, options: SolverOptions, output_count: int
    ) -> None:
        backend, budget, n = operator.backend, operator.budget, len(operator)
        self.info = SolverInfo("direct", n)
        # A small matrix is faster to copy than to evaluate again.
        keeps_copy = (
            operator.precision == DOUBLE
            and n <= backend.hardware.direct_rows
            and 18 * n**2 <= budget.total
        )
        matrix = operator.compute_principal_block(np.arange(n), mirror=keeps_copy)
        require_finite(matrix.diagonal(), matrix.dtype)
        self._matvec = (
            partial(budget.multiply_matrix, matrix.copy())
            if keeps_copy
            else operator.with_precision(DOUBLE).matvec
        )
        self._solve = CholeskyFactor(backend, backend.cholesky(matrix)).solve

    @staticmethod
    def count_matrices(hardware: Hardware) -> float:
        return 1.1 if hardware.factors_in_place else 2.2


class EighSolver(_DirectSolver):
    """Finds the minimum-norm solution, dropping eigenvalues at the rounding level."""

    _matrix_description = "singular or indefinite matrix"

    def __init__(
        self, operator: Operator, options: SolverOptions, output_count: int
    ) -> None:
        backend, dtype = operator.backend, operator.dtype
        self.info = SolverInfo("direct", len(operator))
        self._matvec = operator.with_precision(DOUBLE).matvec
        matrix = operator.compute_principal_block(np.arange(len(operator)), mirror=True)
        require_finite(matrix, dtype)
        eigen = WeightedEigendecomposition(backend, matrix, operator.ridge.weights)
        is_kept = (
            abs(eigen.values)
            > 100 * float(np.finfo(dtype).eps) * abs(eigen.values).max()
        )
        inverses = is_kept / backend.xp.where(is_kept, eigen.values, 1)
        self._solve = partial(eigen.solve, inverse_values=inverses[:, None])

    @staticmethod
    def count_matrices(hardware: Hardware) -> float:
        return hardware.eigh_matrices
