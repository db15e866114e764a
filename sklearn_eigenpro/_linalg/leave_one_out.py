"""Leave-one-out residuals of a linear smoother, without refitting."""

from .._arrays import Array


def compute_loo_residuals(coef: Array, inverse_diagonal: Array) -> Array:
    """Return (A⁻¹y)ᵢ / (A⁻¹)ᵢᵢ, of shape (n_samples, n_outputs).

    Multiplied by the ridge, the arguments are the training residuals and
    1 - leverage, which give the same result.
    """
    return coef / inverse_diagonal[:, None]
