"""The starting point of a warm start."""

from typing import NamedTuple

import numpy as np

from .._arrays import HostArray, Index


class Checkpoint(NamedTuple):
    """Coefficients by row of X. It outlives a fit that fails."""

    support: Index
    coef: HostArray
    epoch_count: int

    def align_coef(self, support: Index, output_count: int) -> HostArray:
        """Return the coefficients of these rows. The solver discards a bad start."""
        coef = np.zeros((len(support), output_count))
        if self.coef.shape[1] == output_count:
            if np.array_equal(self.support, support):
                return self.coef
            _, new, old = np.intersect1d(support, self.support, return_indices=True)
            coef[new] = self.coef[old]
        return coef
