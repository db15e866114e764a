"""The estimators with real-valued targets."""

from dataclasses import dataclass, field
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri
from sklearn.base import MultiOutputMixin, RegressorMixin

from .._arrays import Array, HostArray, InputMatrix, get_float_dtype
from ..backends import Backend, CupyBackend, is_device_array, move_to_host
from .base import KernelModel
from .docs import document_estimator
from .gaussian_process import GaussianProcessMixin
from .inputs import read_queries
from .methods import HostScoreMixin, dispatch_prediction
from .solver_options import AutoTol
from .targets import TargetEncoder


class _Regressor(
    HostScoreMixin, MultiOutputMixin, RegressorMixin, GaussianProcessMixin, KernelModel
):
    @dispatch_prediction
    def predict(
        self, X: ArrayLike, return_std: bool = False, *, return_cov: bool = False
    ) -> Array:
        """Evaluate the fitted function.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples, or their kernel against all the training samples if ``kernel``
            is ``"precomputed"``.
        return_std : bool, default=False
            Whether to return the standard deviation too.
        return_cov : bool, default=False
            Whether to return the covariance of the samples instead.

        Returns
        -------
        y : array of shape (n_samples,) or (n_samples, n_outputs)
            float32 for float32 samples and float64 otherwise; CuPy for CuPy samples.
        std : array of the same shape
            With ``return_std``: that of the Gaussian process whose mean is the model,
            without the noise. Beyond 5,000 training samples, and on large grids, it is
            approximate; see :doc:`uncertainty`.
        cov : array of shape (n_samples, n_samples[, n_outputs])
            With ``return_cov``. It is exact, and above 10,000 training samples requires
            ``solver="direct"``.
        """
        if return_std and return_cov:
            raise ValueError(
                "return_std and return_cov are both True. Request one of them."
            )
        features = read_queries(self, X)
        if return_std:
            return self._predict_with_std(features, X)
        if return_cov:
            covariances = self._compute_covariances(features, X).astype(
                get_float_dtype(features)
            )
            return self._evaluate(features), CupyBackend().to_device(
                covariances
            ) if is_device_array(X) else covariances
        return self._evaluate(features)

    @dispatch_prediction
    def predict_interval(
        self, X: ArrayLike, coverage: float = 0.9
    ) -> tuple[Array, Array]:
        """Return a range in which a new observation should fall, noise included.

        The interval follows the local noise level and its skew. The first call
        calibrates it on held-out training samples; see :doc:`uncertainty`.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples.
        coverage : float, default=0.9
            The fraction of new samples, drawn like the training samples, to be covered.

        Returns
        -------
        lower, upper : arrays of shape (n_samples,) or (n_samples, n_outputs)
            The bounds of each interval, for each output by itself.
        """
        if not (isinstance(coverage, Real) and 0 < coverage < 1):
            raise ValueError(f"coverage must be between 0 and 1. Got {coverage!r}.")
        raw_X = X
        X, calibrator, model = (
            read_queries(self, X),
            self._get_variance_calibrator(),
            self._model,
        )
        intervals, dtype = calibrator.get_intervals(), self._choose_dtype(X)

        def compute_bounds(chunk: InputMatrix, host: Backend) -> HostArray:
            predictions = model.evaluate(chunk := move_to_host(chunk), host, dtype)
            offsets = intervals.compute_offsets(
                chunk, predictions, calibrator.posterior, coverage, host
            )
            bounds = (predictions[:, None] + offsets).astype(get_float_dtype(X))
            return bounds.reshape(-1, 2, *self.dual_coef_.shape[1:])

        bounds = self._map_chunks(
            X, compute_bounds, self._working_width, is_host_only=True
        )
        lower, upper = bounds[:, 0].copy(), bounds[:, 1].copy()
        if (imputation_std := self._compute_imputation_std(raw_X)) is not None:
            radius = (upper - lower) / 2
            growth = (
                np.hypot(radius, ndtri((1 + coverage) / 2) * imputation_std) - radius
            )
            lower -= growth
            upper += growth
        return lower, upper

    def _create_encoder(self, y: HostArray, weights: HostArray) -> TargetEncoder:
        return TargetEncoder(y)


@document_estimator
@dataclass(eq=False, repr=False, kw_only=True)
class EigenProRegressor(_Regressor):
    """Exact kernel ridge regression, for one output or many.

    It solves ``(K + alpha * diag(1 / w)) @ dual_coef_ = y - intercept_``, as
    :class:`~sklearn.kernel_ridge.KernelRidge` does, without having to hold ``K``.

    {parameters}

    {attributes}

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from sklearn_eigenpro import EigenProRegressor
    >>> X, y = make_friedman1(1500, random_state=0)
    >>> model = EigenProRegressor(kernel="gaussian").fit(X[:1000], y[:1000])
    >>> model.score(X[1000:], y[1000:]) > 0.9
    True
    """


@document_estimator
@dataclass(eq=False, repr=False, kw_only=True)
class KernelInterpolator(_Regressor):
    """The function of minimum RKHS norm that passes through every training point.

    It solves ``K @ dual_coef_ = y - intercept_``.

    {parameters}

    {attributes}

    Examples
    --------
    >>> from sklearn_eigenpro import KernelInterpolator
    >>> model = KernelInterpolator().fit([[0.0], [1.0], [3.0]], [2.0, -1.0, 4.0])
    >>> model.predict([[1.0], [3.0]]).round(6)
    array([-1.,  4.])
    """

    _auto_tol = AutoTol(1e-6)
    _follows_kernel_ridge = False  # degree means a trend to users of SciPy
    # These are fixed here, and so are not parameters.
    alpha: ArrayLike | str = field(default=0.0, init=False)
    early_stopping: bool = field(default=False, init=False)
    validation_fraction: float = field(default=0.1, init=False)
    n_iter_no_change: int = field(default=3, init=False)
    n_centers: int | ArrayLike | None = field(default=None, init=False)
