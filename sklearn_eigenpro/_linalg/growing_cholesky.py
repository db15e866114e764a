"""A Cholesky factor to which rows can be appended, on the host."""

from dataclasses import dataclass, field
from threading import Lock

import numpy as np

from .._arrays import HostArray
from .._operator import Operator
from .cholesky import CholeskyFactor

_SPARE_FRACTION, _MIN_SPARE_ROWS = 0.1, 32


@dataclass(eq=False)
class _Storage:
    """Several factors may share it. Only the longest one can grow in place."""

    matrix: HostArray
    used_count: int = 0
    lock: Lock = field(default_factory=Lock)

    def claim_rows(self, start: int, stop: int) -> bool:
        with self.lock:
            if is_free := start == self.used_count and stop <= len(self.matrix):
                self.used_count = stop
            return is_free


@dataclass(frozen=True)
class GrowingCholesky:
    """The factor of a matrix's first ``size`` rows. Extending leaves it valid."""

    size: int = 0
    storage: _Storage = field(default_factory=lambda: _Storage(np.empty((0, 0))))

    @property
    def lower(self) -> HostArray:
        return self.storage.matrix[: self.size, : self.size]

    @staticmethod
    def estimate_bytes(size: int) -> int:
        """Return the peak memory of extending to ``size`` rows."""
        return 8 * (_choose_capacity(size) ** 2 + size**2)

    def extend(self, operator: Operator) -> GrowingCholesky:
        """Return the factor of ``operator``, whose leading block this one factors."""
        host, old, n, storage = operator.backend, self.size, len(operator), self.storage
        if n == old:
            return self
        appended, cross = np.arange(old, n), np.empty((n - old, 0))
        if old:
            block = operator.compute_kernel_block(appended, np.arange(old))
            cross = CholeskyFactor(host, self.lower).solve_lower(block.T).T
        corner = host.cholesky(operator.compute_principal_block(appended), cross)
        if not storage.claim_rows(old, n):
            storage = _Storage(np.zeros((_choose_capacity(n),) * 2), n)
            storage.matrix[:old, :old] = self.lower
        storage.matrix[old:n, :old], storage.matrix[old:n, old:n] = cross, corner
        return GrowingCholesky(n, storage)


def _choose_capacity(size: int) -> int:
    return size + max(int(_SPARE_FRACTION * size), _MIN_SPARE_ROWS)
