"""What a fit records for its posterior."""

from typing import NamedTuple

from .._arrays import HostArray


class PosteriorData(NamedTuple):
    """The linear system that the model solves, for each of its samples."""

    alpha: float | HostArray
    """For a solve that stopped early, the ridge that it most resembles."""
    nugget: float | HostArray
    weights: HostArray
    signal_std: HostArray
    """For each output, the root of the kernel's maximum-likelihood amplitude."""
    mean: HostArray
    """What was subtracted from the targets."""
    training_residuals: HostArray | None = None
    """The targets less the fitted values, if the solve stopped early."""
    exact_dual_coef: HostArray | None = None
    """A⁻¹y, if the model's coefficients differ from it."""
    was_factored: bool = True
    """Whether a factorization was the best way to solve the system."""
    feature_range: HostArray | None = None
    """With a learned metric, the minimum and maximum of each training feature."""
    solver_error: HostArray | None = None
    """For each output, a bound on the RMS residual that a converged solver left."""
