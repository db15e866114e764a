"""The Gaussian process whose mean is the model."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import sparse

from .._arrays import (
    FLOAT32,
    FLOAT64,
    HostArray,
    Index,
    InputMatrix,
    dot_columns,
    dot_rows,
)
from .._external_kernels import CallableKernel
from .._linalg import find_nearest
from .._model import Model
from .._operator import DiagonalRegularizer, MatrixFreeOperator
from ..backends import Backend, NumpyBackend, Points
from .estimator_pool import EstimatorPool, estimate_rounding_variance
from .learning_errors import LearningErrors
from .leave_one_out import SolvedSystem, predict_system_loo
from .local_variances import LocalVarianceEstimator
from .posterior_data import PosteriorData
from .simulation import simulate_errors
from .single_tile import MAX_TILE_SAMPLES, SingleTilePredictor
from .variance_gradients import differentiate_variances
from .variances import (
    ExactVarianceEstimator,
    LooPredictions,
    Queries,
)


class Posterior:
    """A Gaussian process posterior, factored on first use, on the host.

    Variances are for a signal variance of 1, with one column per output or, if all
    outputs share alpha, a single column.
    """

    def __init__(
        self, model: Model, data: PosteriorData, lower: HostArray | None = None
    ) -> None:
        """``lower`` is the Cholesky factor of A, if the fit has kept it."""
        self.model, self.data = model, data
        self._alphas = sorted(set(np.ravel(data.alpha).tolist()))
        self._alpha_labels = np.searchsorted(self._alphas, np.ravel(data.alpha))
        self._pool = EstimatorPool(model, data)
        if lower is not None:
            self._pool.add_factor(self._alphas[0], lower)

    def compute_variances(self, X: InputMatrix, host: Backend) -> HostArray:
        """Return the variance of the function at each sample."""
        operators = self._build_operators(host)
        queries = self._embed_queries(X, operators[0])
        columns = [
            self._pool.get_estimator_for_queries(each, queries).compute_variances(
                each, queries
            )
            for each in operators
        ]
        return self._add_learning_errors(
            np.array(columns).T[:, self._alpha_labels], X, host
        )

    @cached_property
    def single_tile_predictor(self) -> SingleTilePredictor | None:
        """A low-latency predictor, if the model is small and needs no corrections."""
        model, size = self.model, len(self.model.indices)
        if (
            size > MAX_TILE_SAMPLES
            or len(self._alphas) > 1
            or self.data.feature_range is not None
            or sparse.issparse(model.X)
            or model.slopes is not None
            or self._prior_model is not model
        ):
            return None
        with NumpyBackend().session(size**2, model.X.shape[1]) as host:
            (operator,) = self._build_operators(host)
            if (
                operator.budget.is_streaming
                or self._pool.choose_type(operator) is not ExactVarianceEstimator
            ):
                return None
            return SingleTilePredictor(
                model,
                self._pool.get_factor(operator, "return_std"),
                operator.origin,
                operator.load_points(),
            )

    def compute_covariances(self, X: InputMatrix, host: Backend) -> HostArray:
        """Return an array of shape (n_samples, n_samples, n_outputs or 1)."""
        operators = self._build_operators(host)
        points, basis = self._embed_queries(X, operators[0])
        factors = [self._pool.get_factor(each, "A covariance") for each in operators]
        prior, cross = (
            operators[0].compute_tile(points, points),
            operators[0].compute_cross_block(points).T,
        )
        matrices = [
            prior - each.compute_explained(host, cross, basis, is_pairwise=True)
            for each in factors
        ]
        covariances = np.dstack(matrices)[..., self._alpha_labels]
        errors = self._measure_learning_errors(X, host)
        return errors.add_to_covariances(covariances) if errors else covariances

    def simulate_errors(
        self, X: InputMatrix, count: int, rng: np.random.Generator, host: Backend
    ) -> HostArray:
        """Return draws less the mean, of shape (n_samples, n_outputs, count)."""
        labels = np.broadcast_to(self._alpha_labels, self.model.coef.shape[1])
        draws = np.empty((X.shape[0], len(labels), count))
        for label, operator in enumerate(self._build_operators(host)):
            errors = simulate_errors(
                self.model, operator, X, count * int(np.sum(labels == label)), rng
            )
            draws[:, labels == label] = errors.reshape(len(errors), -1, count)
        learning_errors = self._measure_learning_errors(X, host)
        return learning_errors.add_to_draws(draws, rng) if learning_errors else draws

    def compute_std_gradients(self, X: InputMatrix, host: Backend) -> HostArray:
        """Return an array of shape (n_samples, n_outputs or 1, n_features)."""
        X, operators = (
            X.toarray() if sparse.issparse(X) else X,
            self._build_operators(host),
        )
        queries, parts = self._embed_queries(X, operators[0]), []
        for operator in operators:
            if self._pool.choose_type(operator) is LocalVarianceEstimator:
                self._pool.get_factor(operator, "The gradient of the std")
                estimator = self._pool.get_estimator(operator, ExactVarianceEstimator)
            else:
                estimator = self._pool.get_estimator_for_queries(operator, queries)
            parts.append(
                differentiate_variances(
                    estimator, operator, self.model.trend.polynomial, X, queries
                )
            )
        variances, gradients = (
            np.stack(each, axis=1)[:, self._alpha_labels]
            for each in zip(*parts, strict=True)
        )
        if errors := self._measure_learning_errors(X, host):
            assert self.data.feature_range is not None
            # These terms are piecewise quadratic, so central differences are accurate.
            steps = 1e-6 * (
                np.ptp(self.data.feature_range, axis=0)
                + abs(self.data.feature_range).max(axis=0) * 1e-3
                + 1e-100
            )
            changes = [
                self._add_learning_errors(variances, X + each, host)
                - self._add_learning_errors(variances, X - each, host)
                for each in np.diag(steps)
            ]
            gradients = gradients * errors.factors[..., None] ** 2
            gradients = gradients + np.dstack(changes) / (2 * steps)
            variances = errors.add_to_variances(variances)
        is_positive = variances > estimate_rounding_variance(operators[0])
        divisors = np.where(is_positive, 2 * np.sqrt(variances), np.inf)
        return np.asarray(gradients / divisors[..., None])

    def compute_likelihood_terms(
        self, targets: HostArray, host: Backend
    ) -> tuple[HostArray, HostArray]:
        """Return yᵀA⁻¹y and log det A for each output, without any polynomial."""
        factors = [
            self._pool.get_factor(each, "The marginal likelihood")
            for each in self._build_operators(host)
        ]
        forms = np.array(
            [dot_columns(targets, each.solve(host, targets)) for each in factors]
        )
        log_determinants = np.array([each.log_determinant for each in factors])
        labels = self._alpha_labels
        return forms[labels, np.arange(targets.shape[1])], log_determinants[labels]

    def prepare_full_loo(self, host: Backend) -> None:
        """Factor A if leaving out every sample would be slower without, or raise."""
        for operator in self._build_operators(host):
            if self._pool.choose_type(operator) is LocalVarianceEstimator:
                self._pool.get_factor(operator, "predict_leave_one_out")

    @property
    def can_factor(self) -> bool:
        return self._pool.can_factor

    def compute_nearest_variances(
        self, X: InputMatrix, host: Backend, excluded: Index | None = None
    ) -> HostArray:
        """Return the variances given only the nearest training sample, without noise.

        They grow with the distance from the data, and cost about one prediction.
        """
        kernel = self.model.kernel
        operator = self.model.load_operator(
            host, FLOAT32 if kernel.has_cusp else FLOAT64
        )
        points = operator.embed_queries(X)
        nearest, similarities = self._find_nearest(operator, points, excluded)
        diagonal = kernel.diagonal(operator.load_points(nearest))
        explained = similarities**2 / np.where(diagonal > 0, diagonal, np.inf)
        variances = np.asarray(kernel.diagonal(points) - explained).clip(0)[:, None]
        return self._add_learning_errors(variances, X, host)

    def predict_loo(
        self,
        indices: Index,
        targets: HostArray,
        host: Backend,
        is_classification: bool = False,
    ) -> LooPredictions:
        """Leave out each of the model's samples at ``indices``, without refitting.

        ``targets`` are those of all its samples. Each result has a column per output.
        """
        shape = len(indices), targets.shape[1]
        result = LooPredictions(*np.empty((4, *shape)))
        labels = np.broadcast_to(self._alpha_labels, shape[1])
        residuals = self.data.training_residuals
        for label, operator in enumerate(self._build_operators(host)):
            outputs = labels == label
            system = SolvedSystem(
                self.model,
                operator,
                (targets - self.data.mean)[:, outputs],
                self.dual_coef[:, outputs],
                None if residuals is None else residuals[:, outputs],
            )
            part = predict_system_loo(system, indices, self._pool, is_classification)
            for out, values in zip(result, part, strict=True):
                out[:, outputs] = values.reshape(len(indices), -1)
        return result

    def compute_loo_variances(self, indices: Index, host: Backend) -> HostArray:
        """Return the variance at each of the model's samples, were it left out."""
        (operator,) = self._build_operators(host)
        zeros = np.zeros((len(operator), 1))
        estimator = self._pool.get_estimator(operator)
        return np.asarray(
            estimator.predict_loo(operator, indices, zeros, zeros).variances
        )

    @property
    def noise_std(self) -> HostArray:
        """Of a sample of weight 1, with the noise of any WhiteKernel."""
        data = self.data
        is_white = isinstance(self.model.kernel, CallableKernel)
        nugget = np.median(data.nugget * data.weights) if is_white else 0
        return np.asarray(data.signal_std * np.sqrt(data.alpha + nugget))

    @cached_property
    def unscorable_positions(self) -> Index:
        """The model's samples that ``predict_loo`` cannot leave out.

        By default they are those that alone determine a term of the trend.
        """
        model = self.model
        if not model.trend.polynomial:
            return np.empty(0, np.intp)
        orthonormal = np.linalg.qr(model.trend.compute_basis(model.X, model.indices))[0]
        return np.flatnonzero(dot_rows(orthonormal, orthonormal) > 1 - 1e-9)

    @property
    def dual_coef(self) -> HostArray:
        exact = self.data.exact_dual_coef
        return self.model.coef if exact is None else exact

    def _find_nearest(
        self, operator: MatrixFreeOperator, points: Points, excluded: Index | None
    ) -> tuple[Index, HostArray]:
        return find_nearest(operator, points, excluded)

    def _measure_learning_errors(
        self, X: InputMatrix, host: Backend
    ) -> LearningErrors | None:
        if self.data.feature_range is None:
            return None
        return LearningErrors.from_queries(
            X, self.model, self.data.feature_range, self.data.signal_std, host
        )

    def _add_learning_errors(
        self, variances: HostArray, X: InputMatrix, host: Backend
    ) -> HostArray:
        errors = self._measure_learning_errors(X, host)
        return errors.add_to_variances(variances) if errors else variances

    def _embed_queries(self, X: InputMatrix, operator: MatrixFreeOperator) -> Queries:
        polynomial = self.model.trend.polynomial
        return Queries(
            operator.embed_queries(X),
            polynomial(X).T if polynomial else np.empty((0, X.shape[0])),
        )

    @cached_property
    def _prior_model(self) -> Model:
        """The model with the kernel of the Gaussian process."""
        model = self.model
        kernel = model.trend.build_prior_kernel(model.kernel, model.X, model.indices)
        return (
            model
            if kernel is model.kernel
            else replace(model, kernel=kernel, slopes=None)
        )

    def _build_operators(self, host: Backend) -> list[MatrixFreeOperator]:
        """Return the system's matrix for each distinct alpha."""
        ridge = DiagonalRegularizer(0.0, self.data.weights, self.data.nugget)
        operator = self._prior_model.load_operator(host, FLOAT64, ridge)
        return [operator.with_alpha(float(alpha)) for alpha in self._alphas]
