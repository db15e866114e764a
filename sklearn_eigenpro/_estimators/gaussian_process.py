"""The methods that treat a regressor as the posterior of a Gaussian process."""

from contextlib import AbstractContextManager, suppress
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from .._arrays import FLOAT64, Array, HostArray, InputMatrix, get_float_dtype
from .._external_kernels import CallableKernel
from .._linalg import CholeskyFactor
from .._operator import Budget, get_row_bytes
from .._uncertainty import (
    MAX_TILE_QUERIES,
    CalibrationSamples,
    Calibrator,
    compute_log_likelihoods,
    has_random_features,
    predict_all_loo,
)
from ..backends import Backend, CupyBackend, NumpyBackend, is_device_array, move_to_host
from .fitted import FittedEstimator
from .inputs import read_queries, read_raw_columns
from .kernel_choice import is_precomputed
from .methods import dispatch_prediction, snapshot_estimator
from .parameters import draw_seed

# Of query points: for NumPy's sampler, for a Cholesky factor, and if nothing else
# works.
_MAX_SVD_SIZE, _MAX_CHOLESKY_SIZE, _MAX_COVARIANCE_SIZE = 500, 3000, 10_000
_MAX_SIZE_FOR_EXACT_DRAWS = 5000  # training samples


class GaussianProcessMixin(FittedEstimator):
    """Covariances, draws, likelihoods and leave-one-out predictions."""

    @property
    def signal_variance_(self) -> Any:
        """The kernel's maximum-likelihood amplitude, for each output."""
        check_is_fitted(self)
        variances = self._calibrator.posterior.data.signal_std**2
        return variances if self.dual_coef_.ndim > 1 else float(variances[0])

    @dispatch_prediction
    def predict_gradient(
        self, X: ArrayLike, return_std_gradient: bool = False
    ) -> Array:
        """Differentiate the fitted function at each sample.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples.
        return_std_gradient : bool, default=False
            Whether to differentiate the standard deviation too.

        Returns
        -------
        gradient : array of shape (n_samples, [n_outputs,] n_features)
            In the units of ``X`` and of the targets. At a training sample, where the
            Laplace kernel has a cusp, that sample's own term counts as 0.
        std_gradient : array of the same shape
            With ``return_std_gradient``. It is 0 where the standard deviation is.
        """
        gradient = super().predict_gradient(X)
        if not return_std_gradient:
            return gradient
        calibrator = self._get_variance_calibrator()
        signal_std = calibrator.get_signal_std()[:, None]

        def compute_gradients(chunk: InputMatrix, host: Backend) -> HostArray:
            return signal_std * calibrator.posterior.compute_std_gradients(
                move_to_host(chunk), host
            )

        features = read_queries(self, X)
        std_gradient = self._map_chunks(
            features,
            compute_gradients,
            self._working_width * features.shape[1],
            is_host_only=True,
        )
        return gradient, self._convert_gradients(std_gradient, features)

    def sample_y(
        self, X: ArrayLike, n_samples: int = 1, random_state: Any = 0
    ) -> Array:
        """Draw functions from the posterior, and evaluate them at X.

        Small problems use the exact covariance. Large ones use random Fourier features
        and one more solve; see :doc:`uncertainty`.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_queries, n_features)
            The points.
        n_samples : int, default=1
            The number of draws.
        random_state : int, RandomState or None, default=0
            Seeds the draws.

        Returns
        -------
        draws : array of shape (n_queries, [n_outputs,] n_samples)
            Values of the function, without the noise.
        """
        if not isinstance(n_samples, Integral) or n_samples < 1:
            raise ValueError(
                f"n_samples must be a positive integer. Got {n_samples!r}."
            )
        self = snapshot_estimator(self)
        features, calibrator = (
            move_to_host(read_queries(self, X)),
            self._get_variance_calibrator(),
        )
        posterior, count = calibrator.posterior, features.shape[0]
        is_small = (
            count <= _MAX_CHOLESKY_SIZE
            and len(posterior.model.indices) <= _MAX_SIZE_FOR_EXACT_DRAWS
        )
        is_exact = is_small or not has_random_features(posterior.model.kernel)
        if is_exact and (count > _MAX_COVARIANCE_SIZE or not posterior.can_factor):
            raise ValueError(
                f"sample_y with kernel={self._state.kernel_spec['kernel']!r} requires "
                "the exact "
                f"covariance, which is limited to {_MAX_COVARIANCE_SIZE:,} points and "
                "training "
                f"samples. Got {count:,} and {len(posterior.model.indices):,}. Use "
                "fewer, or a "
                'distance kernel by name, such as "matern32".'
            )
        means = self._evaluate(features).reshape(count, -1)
        if is_exact:
            rng, covariances = (
                check_random_state(random_state),
                self._compute_covariances(features, X).reshape(count, count, -1),
            )
            errors = np.stack(
                [
                    _draw_normal(covariances[..., j], n_samples, rng)
                    for j in range(means.shape[1])
                ],
                axis=1,
            )
        else:
            generator = np.random.default_rng(draw_seed(random_state))
            with self._start_host_session(count) as host:
                errors = calibrator.get_signal_std()[
                    :, None
                ] * posterior.simulate_errors(features, n_samples, generator, host)
            if (std := self._compute_imputation_std(X)) is not None:
                errors += move_to_host(std).reshape(
                    count, -1, 1
                ) * generator.standard_normal(errors.shape)
        draws = (
            (means[..., None] + errors)
            .reshape(count, *self.dual_coef_.shape[1:], -1)
            .astype(get_float_dtype(features))
        )
        return CupyBackend().to_device(draws) if is_device_array(X) else draws

    def log_marginal_likelihood(self) -> float:
        """Return the log density of the training targets, summed over the outputs.

        The covariance is ``signal_variance_ * (K + alpha_ / sample_weight)``. With a
        polynomial ``trend`` or a spline, this is the restricted likelihood (REML).

        Returns
        -------
        log_likelihood : float
            Exact. Above 10,000 samples it requires ``solver="direct"``.
        """
        self = snapshot_estimator(self)
        samples = self._get_training_samples("log_marginal_likelihood")
        with self._start_host_session(0) as host:
            return float(
                compute_log_likelihoods(self._calibrator.posterior, samples, host).sum()
            )

    def predict_leave_one_out(self, return_std: bool = False) -> Any:
        """Predict each training sample from all the others, without refitting.

        The kernel, ``alpha_`` and any learned metric stay as fitted, and ``groups``
        are ignored. Copies of a sample are left out with it.
        Above 5,000 samples of up to three features it is approximate.

        Parameters
        ----------
        return_std : bool, default=False
            Whether to return the standard deviations too, as ``predict`` does.

        Returns
        -------
        y : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            For the training samples in their order, without those of zero weight and
            those that early stopping held out. NaN where the trend needs the sample.
        std : ndarray of the same shape
            With ``return_std``.
        """
        self = snapshot_estimator(self)
        samples, posterior = (
            self._get_training_samples("predict_leave_one_out"),
            self._calibrator.posterior,
        )
        if len(posterior.model.indices) < 2:
            raise ValueError(
                "predict_leave_one_out requires at least 2 distinct samples. Got 1."
            )
        trend, parameters = posterior.model.trend, self._state.fold_parameters or {}
        refits_mean = parameters.get("fit_intercept", False) and not (
            trend.is_joint or trend.additive
        )
        with self._start_host_session(len(samples.weights)) as host:
            predictions, variances = predict_all_loo(
                posterior, samples, refits_mean, host
            )
        shape = -1, *self.dual_coef_.shape[1:]
        std = (posterior.data.signal_std * np.sqrt(variances)).reshape(shape)
        return (
            (predictions.reshape(shape), std)
            if return_std
            else predictions.reshape(shape)
        )

    def _predict_with_std(self, features: InputMatrix, X: Any) -> tuple[Array, Array]:
        """``features`` are the validated form of the user's X."""
        calibrator = self._get_variance_calibrator()
        signal_std, shape = (
            calibrator.get_signal_std(),
            (-1, *self.dual_coef_.shape[1:]),
        )
        if (
            isinstance(features, np.ndarray)
            and len(features) <= MAX_TILE_QUERIES
            and self._choose_dtype(features) == features.dtype == FLOAT64
            and calibrator.posterior.model is self._model
            and (predictor := calibrator.posterior.single_tile_predictor)
        ):
            means, variances = predictor(features)
            return means.reshape(shape), (
                signal_std * np.sqrt(variances + self._compute_nugget(features))
            ).reshape(shape)

        def compute_chunk(chunk: InputMatrix, host: Backend) -> HostArray:
            variances = calibrator.posterior.compute_variances(
                chunk := move_to_host(chunk), host
            )
            std = signal_std * np.sqrt(variances + self._compute_nugget(chunk))
            return std.astype(get_float_dtype(features)).reshape(shape)

        std = self._map_chunks(
            features, compute_chunk, self._working_width, is_host_only=True
        )
        if (imputation_std := self._compute_imputation_std(X)) is not None:
            std = np.hypot(std, imputation_std, dtype=std.dtype)
        return self._evaluate(features), std

    def _compute_covariances(self, features: InputMatrix, X: Any) -> HostArray:
        calibrator, count, features = (
            self._get_variance_calibrator(),
            features.shape[0],
            move_to_host(features),
        )
        model = calibrator.posterior.model
        with self._start_host_session(count) as host:
            Budget.from_input(features, host, model.max_memory).require_bytes(
                8
                * count
                * ((3 + 2 * model.coef.shape[1]) * count + 3 * len(model.indices)),
                f"The covariance of {count:,} points",
                "Use fewer points, return_std or sample_y",
            )
            covariances = calibrator.posterior.compute_covariances(features, host)
        signal_variance, i = calibrator.get_signal_std() ** 2, np.arange(count)
        covariances = covariances * signal_variance
        covariances[i, i] = covariances[i, i].clip(
            0
        ) + signal_variance * self._compute_nugget(features)
        if (imputation_std := self._compute_imputation_std(X)) is not None:
            covariances[i, i] += move_to_host(imputation_std).reshape(count, -1) ** 2
        return covariances.reshape(count, count, *self.dual_coef_.shape[1:])

    def _compute_nugget(self, X: InputMatrix) -> HostArray | float:
        """As in scikit-learn, a WhiteKernel is part of the function."""
        kernel = self._model.kernel
        nugget = (
            kernel.compute_nugget(X) if isinstance(kernel, CallableKernel) else None
        )
        return 0.0 if nugget is None else nugget[:, None]

    def _get_training_samples(self, method: str) -> CalibrationSamples:
        if (samples := self._get_variance_calibrator().samples) is None:
            raise ValueError(
                f"{method} requires the training samples, which a model with n_centers "
                "does not keep. Fit the exact model, or use cross_val_predict."
            )
        return samples

    def _start_host_session(self, query_count: int) -> AbstractContextManager[Backend]:
        size = len(self.support_)
        return NumpyBackend().session(size * (query_count + size), self.X_fit_.shape[1])

    def _compute_imputation_std(self, X: Any) -> Array | None:
        """Return the spread that the missing numbers leave, or None if none is."""
        if (columns := self._state.columns) is None:
            return None
        gaps = columns.find_gaps(read_raw_columns(self, X, reset=False))
        if not gaps.any():
            return None
        # A permutation's squared change is twice the variance due to that column.
        std = np.sqrt(gaps @ self._get_permutation_changes() / 2).reshape(
            -1, *self.dual_coef_.shape[1:]
        )
        return CupyBackend().to_device(std) if is_device_array(X) else std

    @property
    def _working_width(self) -> int:
        """The float64 values per sample that an error bar needs at once."""
        return 2 * self._model.coef.shape[1] + get_row_bytes(self.X_fit_) // 8

    def _get_variance_calibrator(self) -> Calibrator:
        if is_precomputed(self._state.kernel_spec["kernel"]):
            raise ValueError(
                "Error bars need k(x, x) for the new samples, which "
                'kernel="precomputed" '
                "does not give. Pass the kernel as a callable k(X, Z)."
            )
        return self._calibrator


def _draw_normal(
    covariance: HostArray, count: int, rng: np.random.RandomState
) -> HostArray:
    """Return draws as columns. Small ones equal ``GaussianProcessRegressor``'s."""
    size = len(covariance)
    if size > _MAX_SVD_SIZE:
        # Rounding errors are relative to the prior, and may exceed a tiny variance.
        with suppress(np.linalg.LinAlgError):
            scale = np.full(size, covariance.diagonal().mean())
            factor = CholeskyFactor.from_matrix(
                NumpyBackend(), covariance.copy, scale, max_jitter=1e-4
            )
            return np.asarray(
                np.tril(factor.lower) @ rng.standard_normal((size, count))
            )
    return rng.multivariate_normal(
        np.zeros(size), covariance, count, check_valid="ignore"
    ).T
