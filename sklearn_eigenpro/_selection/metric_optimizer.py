"""Stochastic gradient descent on the leave-one-out loss, over a feature transform.

The transform is z = (e^s ∘ u(x)) (I + M), where each u_j is increasing and piecewise
linear. With W = A⁻¹ on a batch and a = Wy, the leave-one-out residuals are r = D⁻¹a,
for D the diagonal of W, or its diagonal blocks if there are groups. With q = D⁻¹wr,
the loss Σ w|r|² has the gradient W E W - Wqaᵀ - aqᵀW in A, where E is qrᵀ + rqᵀ
restricted to the pattern of D.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._arrays import FLOAT64, Array, DType, HostArray, Index, add_to_diagonal, dot_rows
from .._linalg import (
    CholeskyFactor,
    compute_loo_residuals,
    find_smallest,
    partition_by_random_projection,
    project_on_anchor_axes,
)
from .._preprocessing import Task
from .._transforms import FeatureExpansion
from ..backends import Backend, Formula, NumpyBackend, Points
from .warps import WarpBasis

_BATCHES_PER_STEP = 2  # independent of the number of threads
_STEPS_PER_NEIGHBOR_SEARCH = 10

_LEARNING_RATES = {
    "overall": 0.1,
    "alpha": 0.15,
    "columns": 0.08,
    "scales": 0.1,
    "slopes": 0.05,
    "mixing": 0.015,
}
_MIXING_WEIGHT_DECAY = 0.03
_MAX_ALPHA = 100

type Parameters = dict[str, HostArray]
"""A subset of the keys of ``_LEARNING_RATES``. All but "mixing" are logarithms."""


class LearningSet(NamedTuple):
    """The samples to learn from, on the host, with the validation samples first."""

    basis: WarpBasis
    targets: HostArray
    weights: HostArray
    task: Task = "regression"
    groups: Index | None = None
    validation_count: int = 0
    expansion: FeatureExpansion | None = None
    """What was applied to the samples before the basis."""


class Schedule(NamedTuple):
    step_count: int
    batch_size: int
    learning_rate_scale: float = 1.0
    mixing_rate_scale: float = 1.0


class MetricState(NamedTuple):
    """A transform: each feature's initial rise over each piece, and the parameters."""

    initial_heights: HostArray
    parameters: Parameters

    @property
    def heights(self) -> HostArray:
        """Each feature's rise over each piece, scales included."""
        logs = sum(
            self.parameters.get(name, 0)
            for name in ("overall", "columns", "scales", "slopes")
        )
        return np.asarray(self.initial_heights * np.exp(logs))

    @property
    def mixing(self) -> HostArray | None:
        """The matrix that multiplies the leading features."""
        M = self.parameters.get("mixing")
        return None if M is None else np.eye(len(M)) + M


@dataclass
class MetricOptimizer:
    """Trains and validates transforms for one kernel. Batches run on the backend."""

    samples: LearningSet
    formula: Formula
    backend: Backend
    dtype: DType
    alpha_range: tuple[float, float]
    progress_callback: Callable[[], None]
    _typical_loss: float = 0.0

    def optimize_state(
        self, start: MetricState, indices: Index, schedule: Schedule, seed: int
    ) -> MetricState:
        """Run Adam, with a learning rate that decays to 0 over the second half."""
        step_count, size, rate_scale, mixing_rate_scale = schedule
        rates = _LEARNING_RATES | {
            "mixing": mixing_rate_scale * _LEARNING_RATES["mixing"]
        }
        # Scoring the far samples would tune the transform for a sparser problem.
        scored_count = len(indices) if len(indices) <= size else size // 2
        rng, current = np.random.default_rng(seed), start
        means: dict[str, Any] = dict.fromkeys(start.parameters, 0.0)
        squares, self._typical_loss = dict(means), 0.0
        for step in range(step_count):
            self._start_step(step, current, rng)
            if step % _STEPS_PER_NEIGHBOR_SEARCH == 0:
                batches = self._draw_batches(current, indices, size // 2, rng)
            differentiate = partial(self.compute_gradients, current, scored_count)
            results = list(self.backend.map(differentiate, batches.pop()))
            gradients = self._combine_gradients(results, current)
            rate = rate_scale * min(1, 2 * (1 - step / step_count))
            parameters = {}
            for name, value in current.parameters.items():
                gradient = gradients[name]
                square = np.mean(gradient**2) if name == "mixing" else gradient**2
                means[name] = 0.8 * means[name] + 0.2 * gradient
                squares[name] = 0.95 * squares[name] + 0.05 * square
                rms = np.sqrt(squares[name] / (1 - 0.95 ** (step + 1))) + 1e-8
                parameters[name] = value - rate * rates[name] * means[name] / rms
            if "mixing" in parameters:
                parameters["mixing"] *= 1 - rate * _MIXING_WEIGHT_DECAY
            parameters["alpha"] = np.log(self.clip_alpha(parameters))
            current = MetricState(start.initial_heights, parameters)
            self.progress_callback()
        return current

    def compute_validation_residuals(
        self, state: MetricState, block_size: int
    ) -> HostArray:
        """Return the residuals of the validation samples, for a fit to the others.

        The best transform depends on the density of the samples. So they are not
        subsampled, but fitted in local blocks, each with a few samples from elsewhere.
        """
        backend, targets, count = (
            self.backend,
            self.samples.targets,
            self.samples.validation_count,
        )
        everything, rng, host = (
            np.arange(len(targets)),
            np.random.default_rng(0),
            NumpyBackend(),
        )
        Z = self.transform_samples(state, everything)[1]
        project = partial(project_on_anchor_axes, Z, host)
        blocks = partition_by_random_projection(
            everything, block_size, project, host, rng
        ).batches
        shared = rng.permutation(everything[count:])[: block_size // 5]
        residuals = targets[:count].copy()

        def predict_block(indices: Index) -> None:
            validation = indices[indices < count]
            training = np.union1d(indices[indices >= count], shared)
            if len(validation):
                X, known = (
                    self._create_points(Z[each] - Z[validation[0]])
                    for each in (validation, training)
                )
                coef = self._factor_system(known, state, training).solve(
                    backend.to_device(targets[training])
                )
                residuals[validation] -= backend.to_host(
                    self._evaluate_tile(self.formula, X, known) @ coef
                )

        list(backend.map(predict_block, blocks))
        return residuals

    def compute_gradients(
        self, state: MetricState, scored_count: int, indices: Index
    ) -> tuple[Any, Parameters]:
        """Return the loss on a batch's first samples, and its gradient."""
        U, Z = self.transform_samples(state, indices)
        loss, Z_gradient, alpha_gradient = self._differentiate_loss(
            self._create_points(Z), state, scored_count, indices
        )
        mixing = state.mixing
        U_gradient = self._mix_features(
            Z_gradient, None if mixing is None else mixing.T
        )
        scales = np.einsum("ij,ij->j", U_gradient, U, dtype=FLOAT64)[:, None]
        gradients = {"overall": scales.sum(), "alpha": alpha_gradient, "scales": scales}
        if "slopes" in state.parameters:
            gradients["slopes"] = state.heights * self.samples.basis.backpropagate(
                indices, U_gradient
            )
        if mixing is not None:
            gradients["mixing"] = U[:, : len(mixing)].T @ Z_gradient[:, : len(mixing)]
        return loss, gradients

    def _start_step(
        self, step: int, state: MetricState, rng: np.random.Generator
    ) -> None:
        """Let a subclass change the samples."""

    def _combine_gradients(
        self, results: list[tuple[Any, Parameters]], state: MetricState
    ) -> Parameters:
        # On smooth data the loss and its gradient fall by orders of magnitude.
        self._update_typical_loss(sum(each for each, _ in results))
        return {
            name: np.sum([each[name] for _, each in results], axis=0)
            / (self._typical_loss or 1)
            for name in state.parameters
        }

    def _update_typical_loss(self, loss: float) -> None:
        self._typical_loss = loss**0.3 * (self._typical_loss or loss) ** 0.7

    def _draw_batches(
        self, state: MetricState, indices: Index, half: int, rng: np.random.Generator
    ) -> list[list[Index]]:
        """Return the next steps' batches: neighbors of a random sample, and others."""
        if len(indices) <= 2 * half:
            return [[indices]] * _STEPS_PER_NEIGHBOR_SEARCH
        Z = self.transform_samples(state, indices)[1]
        seeds = Z[
            rng.integers(
                len(indices), size=_BATCHES_PER_STEP * _STEPS_PER_NEIGHBOR_SEARCH
            )
        ]
        batches = []
        for distances in dot_rows(Z, Z) - 2 * seeds @ Z.T:
            near = find_smallest(distances, half)
            far = rng.choice(np.delete(indices, near), half, replace=False)
            batches.append(np.concatenate([indices[near], far]))
        return [
            batches[i::_STEPS_PER_NEIGHBOR_SEARCH]
            for i in range(_STEPS_PER_NEIGHBOR_SEARCH)
        ]

    def _differentiate_loss(
        self, Z: Points, state: MetricState, scored_count: int, indices: Index
    ) -> tuple[Any, HostArray, float]:
        backend, samples = self.backend, self.samples
        y, w = (
            backend.to_device(each[indices].astype(self.dtype))
            for each in (samples.targets, samples.weights)
        )
        W = backend.inverse(self._factor_system(Z, state, indices).lower)
        loss, H = self._differentiate_system(W, W @ y, state, scored_count, indices)
        alpha_gradient = float((H.diagonal() / w).sum()) * self.clip_alpha(
            state.parameters
        )
        H *= self._evaluate_tile(self.formula.slope, Z, Z)
        X = Z.coordinates
        if self.formula.pairing == "cityblock":
            Z_gradient = 2 * backend.signed_sums(H, X, X).astype(self.dtype)
        else:
            Z_gradient = 4 * (H.sum(axis=1)[:, None] * X - H @ X)
        return loss, backend.to_host(Z_gradient), alpha_gradient

    def _differentiate_system(
        self, W: Array, a: Array, state: MetricState, scored_count: int, indices: Index
    ) -> tuple[Any, Array]:
        """Return the loss and its gradient in A. W is overwritten."""
        backend, xp, samples = self.backend, self.backend.xp, self.samples
        w = backend.to_device(samples.weights[indices].astype(self.dtype))
        if samples.groups is None:
            d, W = W.diagonal()[:scored_count], W[:scored_count]
            r = compute_loo_residuals(a[:scored_count], d)
            losses = w[:scored_count] * dot_rows(r, r)
            u = W.T @ (r * (w[:scored_count] / d)[:, None])
            W *= xp.sqrt(2 * losses / d)[:, None]
            H = W.T @ W
        else:
            groups = backend.to_device(samples.groups[indices])
            pattern = groups[:, None] == groups
            D = CholeskyFactor.from_matrix(backend, lambda: W * pattern, W.diagonal())
            r = D.solve(a)
            weighted = w[:, None] * r
            weighted[scored_count:] = 0
            losses, q = dot_rows(weighted, r), D.solve(weighted)
            u, H = W @ q, W @ ((q @ r.T + r @ q.T) * pattern) @ W
        H -= xp.concatenate([u.T, a.T]).T @ xp.concatenate([a.T, u.T])
        return float(losses.sum()), H

    def transform_samples(
        self, state: MetricState, indices: Index
    ) -> tuple[HostArray, HostArray]:
        """Return the samples before and after mixing."""
        U, mixing = self.samples.basis.transform(indices, state.heights), state.mixing
        U = (U - U.mean(axis=0)).astype(self.dtype, copy=False)
        return U, self._mix_features(U, mixing)

    def _mix_features(self, U: HostArray, mixing: HostArray | None) -> HostArray:
        if mixing is None:
            return U
        return np.hstack(
            [U[:, : len(mixing)] @ mixing.astype(self.dtype), U[:, len(mixing) :]]
        )

    def clip_alpha(self, parameters: Parameters) -> float:
        lowest, highest = self.alpha_range
        alpha = min(float(np.exp(parameters["alpha"])), highest, _MAX_ALPHA)
        return max(alpha, lowest, 1e-11 if self.dtype == FLOAT64 else 1e-4)

    def _factor_system(
        self, Z: Points, state: MetricState, indices: Index
    ) -> CholeskyFactor:
        ridge = self.clip_alpha(state.parameters) / self.samples.weights[indices]
        ridge = self.backend.to_device(ridge.astype(self.dtype))

        def build_matrix() -> Array:
            matrix = self._evaluate_tile(self.formula, Z, Z)
            add_to_diagonal(matrix, ridge)
            return matrix

        return CholeskyFactor.from_matrix(self.backend, build_matrix, ridge + 1)

    def _create_points(self, Z: HostArray) -> Points:
        return Points(*map(self.backend.to_device, (Z, dot_rows(Z, Z))))

    def _evaluate_tile(self, formula: Formula, X: Points, Z: Points) -> Array:
        out = self.backend.xp.empty((len(X), len(Z)), self.dtype)
        self.backend.evaluate(formula, X, Z, out)
        return out
