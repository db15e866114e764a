"""The uncertainty of a local model, whose leaves are small Gaussian processes."""

from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np

from .._arrays import HostArray, Index, InputMatrix, split_range
from .._linalg import KrigingFactor, find_nearest, group_by_label
from .._model import LocalExpansion, LocalModel, Model
from .._operator import DiagonalRegularizer, MatrixFreeOperator
from ..backends import Backend, Points
from .estimator_pool import EstimatorPool
from .posterior import Posterior
from .posterior_data import PosteriorData
from .variances import KrigingEstimator, KrigingTask, LooPredictions, VarianceEstimator

_QUERIES_PER_BATCH = 1024


class LeafVarianceEstimator(KrigingEstimator):
    """Factors the leaves that the queries lie in, on each call."""

    def __init__(self, expansion: LocalExpansion) -> None:
        self._expansion = expansion

    def map_factors(
        self, task: KrigingTask, operator: MatrixFreeOperator, X: Points
    ) -> HostArray:
        def run_batches(members: Index, queries: Index) -> HostArray:
            factor, samples = _factor_leaf(operator, members)
            return np.concatenate(
                [
                    task(factor, samples, queries[batch])
                    for batch in split_range(len(queries), _QUERIES_PER_BATCH)
                ]
            )

        return _map_heaviest_leaves(run_batches, self._expansion, X, operator.backend)

    def predict_loo(
        self,
        operator: MatrixFreeOperator,
        indices: Index,
        targets: HostArray,
        dual_coef: HostArray,
    ) -> LooPredictions:
        """Blend the leaves' own results. The global part counts as fixed."""
        expansion, host = self._expansion, operator.backend

        def leave_out_queries(
            members: Index, coef: HostArray, queries: Index
        ) -> HostArray:
            factor, own = (
                _factor_leaf(operator, members)[0],
                np.searchsorted(members, indices[queries]),
            )
            ones = factor.solve(host, np.ones((len(members), 1)))
            solution = np.hstack([coef * expansion.scale, ones])[own]
            return np.column_stack(
                LooPredictions.from_solution(
                    solution,
                    factor.compute_inverse_diagonal(host, own),
                    operator.ridge.values[indices[queries]],
                )
            )

        blend, positions = 0.0, np.empty(len(operator), np.intp)
        for i, route in enumerate(
            expansion.route_points(operator.load_points(indices))
        ):
            # Rounding may route a sample at a cut away from the leaf that holds it.
            positions[expansion.members[i]] = np.arange(len(operator))
            leaves = (
                np.searchsorted(expansion.bounds[i], positions[indices], "right") - 1
            )
            blend = blend + route.weights[:, None] * expansion.map_leaves(
                leave_out_queries, i, leaves, host
            )
        return LooPredictions(np.asarray(blend)[:, :-3], *np.asarray(blend)[:, -3:].T)


class _LeafEstimatorPool(EstimatorPool):
    """Has only the leaves' estimator, and no factor of the whole matrix."""

    _model: LocalModel

    def choose_type(self, operator: MatrixFreeOperator) -> type[VarianceEstimator]:
        return LeafVarianceEstimator

    def get_factor(self, operator: MatrixFreeOperator, subject: str) -> NoReturn:
        _refuse_joint_result(subject)

    def _create_estimator(
        self, operator: MatrixFreeOperator, estimator_type: type[VarianceEstimator]
    ) -> VarianceEstimator:
        return LeafVarianceEstimator(self._model.expansion)


class LocalPosterior(Posterior):
    """A query's variance is that of the leaf with the largest weight."""

    def __init__(self, model: LocalModel, data: PosteriorData) -> None:
        super().__init__(model, data)
        self._pool = _LeafEstimatorPool(model, data)
        self._expansion = expansion = model.expansion
        self.unscorable_positions = expansion.centers

    @property
    def dual_coef(self) -> HostArray:
        coef = np.empty(self.model.coef.shape)
        coef[self._expansion.members[0]] = self._expansion.coef[0]
        return np.asarray(coef * self._expansion.scale)

    def predict_loo(
        self,
        indices: Index,
        targets: HostArray,
        host: Backend,
        is_classification: bool = False,
    ) -> LooPredictions:
        ridge = DiagonalRegularizer(
            float(np.max(self.data.alpha)), self.data.weights, self.data.nugget
        )
        operator = self.model.load_operator(host, self._expansion.coef.dtype, ridge)
        residuals, *others = LeafVarianceEstimator(self._expansion).predict_loo(
            operator, indices, targets, targets
        )
        return LooPredictions(
            residuals,
            *(np.broadcast_to(each[:, None], residuals.shape) for each in others),
        )

    def simulate_errors(
        self, X: InputMatrix, count: int, rng: np.random.Generator, host: Backend
    ) -> NoReturn:
        _refuse_joint_result("sample_y")

    def prepare_full_loo(self, host: Backend) -> NoReturn:
        _refuse_joint_result("predict_leave_one_out")

    def _find_nearest(
        self, operator: MatrixFreeOperator, points: Points, excluded: Index | None
    ) -> tuple[Index, HostArray]:
        def search_leaf(members: Index, queries: Index) -> HostArray:
            own = (
                None
                if excluded is None
                else np.searchsorted(members, excluded[queries])
            )
            nearest, similarities = find_nearest(
                operator.with_subset(members), points[queries], own
            )
            return np.column_stack([members[nearest], similarities])

        nearest, similarities = _map_heaviest_leaves(
            search_leaf, self._expansion, points, operator.backend
        ).T
        return nearest.astype(np.intp), similarities


def create_posterior(
    model: Model, data: PosteriorData, lower: HostArray | None = None
) -> Posterior:
    return (
        LocalPosterior(model, data)
        if isinstance(model, LocalModel)
        else Posterior(model, data, lower)
    )


def _map_heaviest_leaves(
    task: Callable[[Index, Index], HostArray],
    expansion: LocalExpansion,
    X: Points,
    host: Backend,
) -> HostArray:
    """Call ``task(members, queries)`` for each query's nonempty leaf of most weight."""
    routes = expansion.route_points(X)
    heaviest = np.argmax(
        [
            each.weights * (np.diff(bounds)[each.leaves] > 0)
            for each, bounds in zip(routes, expansion.bounds, strict=True)
        ],
        axis=0,
    )
    groups = group_by_label(heaviest)

    def run_task(
        own: Index, members: Index, _coef: HostArray, queries: Index
    ) -> HostArray:
        return task(members, own[queries])

    results = np.concatenate(
        [
            expansion.map_leaves(partial(run_task, own), i, routes[i].leaves[own], host)
            for i, own in groups
        ]
    )
    return np.asarray(results[np.argsort(np.concatenate([own for _, own in groups]))])


def _factor_leaf(
    operator: MatrixFreeOperator, members: Index
) -> tuple[KrigingFactor, MatrixFreeOperator]:
    samples, ridge = (
        operator.with_subset(members).to_memory(),
        operator.ridge.values[members],
    )
    build = partial(operator.compute_principal_block, members)
    factor = KrigingFactor.from_matrix(
        operator.backend,
        build,
        samples.compute_kernel_diagonal() + ridge,
        ridge,
        np.empty((len(members), 0)),
    )
    return factor, samples


def _refuse_joint_result(subject: str) -> NoReturn:
    raise ValueError(
        f"{subject} requires a single Gaussian process, which a model with n_neighbors "
        "is not. Use return_std or predict_interval, or fit the exact model."
    )
