"""Turns the ``trend`` parameter and the kernel's requirement into a basis."""

from math import comb

from scipy import sparse

from .._model import TREND_DEGREES, PolynomialBasis
from .._operator import Budget
from .._preprocessing import Dataset
from .kernel_choice import get_min_degree, is_precomputed
from .parameters import Parameters, is_among, is_metric_learned

_BASIS_COPIES = 10  # the basis, its dual, the projection's factors and temporaries


def check_trend(parameters: Parameters) -> None:
    """Reject a trend that conflicts with the kernel or with other parameters."""
    kernel, trend = parameters["kernel"], parameters["trend"]
    min_degree, degree = get_min_degree(kernel), _choose_degree(trend, kernel)
    if degree < min_degree:
        raise ValueError(
            f"kernel={kernel!r} requires at least "
            f'trend="{list(TREND_DEGREES)[min_degree]}". '
            f'Got trend={trend!r}. Use trend="auto".'
        )
    if degree < 0:
        return
    subject = f"kernel={kernel!r}" if trend == "auto" else f"trend={trend!r}"
    conflicts = {
        "fit_intercept=False": not parameters["fit_intercept"],
        "a learned metric, which has an additive trend": is_metric_learned(
            parameters["metric"]
        ),
        'kernel="precomputed"': is_precomputed(kernel),
        "n_neighbors": parameters["n_neighbors"] is not None,
    }
    if cause := next(filter(conflicts.get, conflicts), None):
        raise ValueError(
            f"{subject} fits a polynomial, so it cannot be combined with {cause}. "
            "Remove one of the two."
        )
    if min_degree >= 0 and parameters["n_centers"] is not None:
        raise ValueError(
            f"n_centers requires a positive definite kernel, and kernel={kernel!r} is "
            "a "
            'spline. Use kernel="matern32", or remove n_centers.'
        )


def build_polynomial(
    parameters: Parameters, kernel: object, dataset: Dataset, budget: Budget
) -> PolynomialBasis | None:
    """Return the basis to fit jointly with ``kernel``, or None for the intercept."""
    trend, X, active = parameters["trend"], dataset.X, dataset.active_indices
    if (degree := _choose_degree(trend, kernel)) < 0:
        return None
    if sparse.issparse(X):
        raise ValueError(
            f"kernel={kernel!r} with trend={trend!r} requires dense X, but X is "
            "sparse. Pass X.toarray()."
        )
    term_count = comb(X.shape[1] + degree, degree)
    if term_count <= len(active):
        budget.require_bytes(
            8 * _BASIS_COPIES * term_count * len(active),
            f"A trend of {term_count:,} terms on {len(active):,} samples",
            "Use a lower trend or fewer features",
        )
    return PolynomialBasis.from_samples(
        X[active], degree, is_among(parameters["metric"], ("haversine",))
    )


def _choose_degree(trend: str, kernel: object) -> int:
    if trend == "constant" and is_among(kernel, ("linear",)):
        return -1  # its intercept is fitted jointly anyway
    return TREND_DEGREES.get(trend, get_min_degree(kernel))
