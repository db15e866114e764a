"""k(X, samples) @ coef + trend(X), evaluated in chunks of bounded size."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from .._arrays import (
    FLOAT64,
    Array,
    DType,
    HostArray,
    Index,
    InputMatrix,
    split_range,
)
from .._binary_features import has_binary_features, specialize_for_binary
from .._operator import (
    DOUBLE,
    SINGLE,
    Budget,
    DiagonalRegularizer,
    InvertedIndexRows,
    KernelContext,
    MatrixFreeOperator,
    Rows,
    TileEvaluator,
    embed_queries,
    multiply_cross_kernel,
)
from ..backends import Backend, Formula, Points
from ..kernels import FormulaKernel, Kernel
from .gradients import compute_embedded_gradients
from .trend import Trend


@dataclass(frozen=True, eq=False)
class Model:
    """A kernel expansion on ``X[indices]``. Device copies are cached between calls."""

    kernel: Kernel
    X: InputMatrix
    indices: Index
    coef: HostArray
    trend: Trend
    max_memory: int | None = None
    slopes: HostArray | None = None
    """For the linear kernel, the primal coefficients, which avoid cancellation."""
    accuracy: float | None = None
    """The relative error that a sum over a tree may have."""
    _device_cache: dict[tuple[Any, ...], Any] = field(default_factory=dict, init=False)

    @property
    def term_count(self) -> int:
        """The number of kernel values that one prediction takes."""
        return len(self.indices)

    def evaluate(self, X: InputMatrix, backend: Backend, dtype: DType) -> Array:
        """Return the function at each sample, on a backend that is in session."""
        model = self._primal_model or self
        if self._binary_model and has_binary_features(X):
            model = self._binary_model
        context, rows = model._load_rows(backend, dtype)
        coef, scale = model._load_coef(backend, dtype)
        values = multiply_cross_kernel(
            TileEvaluator(context, dtype, self.accuracy), X, rows, coef
        )
        values *= scale
        values += backend.to_device(self.trend.evaluate(X))
        return values

    def compute_gradients(
        self, X: InputMatrix, backend: Backend, dtype: DType
    ) -> Array:
        """Return the gradients, of shape (n_samples, n_outputs, n_features)."""
        if not isinstance(kernel := self.kernel, FormulaKernel):
            raise ValueError(
                "predict_gradient requires the kernel's formula, which a callable, a "
                "precomputed matrix and the chi-squared kernels do not give. Use a "
                "named kernel or a kernels.DistanceKernel, or take finite differences."
            )
        if kernel.pairing == "relative":
            raise ValueError(
                'predict_gradient does not support kernel="tanimoto". To measure the '
                "effect of a feature, predict the sample with that feature changed."
            )
        model = self._primal_model or self
        context, rows = model._load_rows(backend, dtype)
        points = embed_queries(X, context, dtype)
        # A gradient is the small difference of two sums.
        tiles = TileEvaluator(context, dtype, self.accuracy and self.accuracy / 1000)
        inner, scale = model._differentiate_expansion(
            tiles, kernel.formula, points, rows
        )
        dense = backend.to_device(X.toarray() if sparse.issparse(X) else X)
        out = backend.xp.empty((len(dense), len(inner), dense.shape[1]))
        for output in range(len(inner)):
            out[:, output] = scale[output] * kernel.pull_back(
                dense, inner[output], backend.xp
            )
            if (slopes := self.trend.compute_gradients(dense, output)) is not None:
                out[:, output] += backend.to_device(slopes)
        return out

    def cache_device_copy(self, backend: Backend, X: Array) -> None:
        """Keep a device copy of ``self.X``, to avoid the first upload."""
        if self.slopes is None:
            self._device_cache["X", backend.place] = X

    def load_operator(
        self,
        host: Backend,
        dtype: DType = FLOAT64,
        ridge: DiagonalRegularizer | None = None,
    ) -> MatrixFreeOperator:
        """Return the kernel matrix of the model's samples, by default with no ridge."""
        context, rows = self._load_rows(host, dtype)
        return MatrixFreeOperator(
            context.stream_rows(self.X, dtype, self.indices),
            DOUBLE if dtype == FLOAT64 else SINGLE,
            ridge or DiagonalRegularizer(0.0, np.broadcast_to(1.0, len(self.indices))),
            rows,
        )

    def _differentiate_expansion(
        self, tiles: TileEvaluator, formula: Formula, points: Points, rows: Rows
    ) -> tuple[Array, Array]:
        """Return the gradients in the embedded coordinates, and each output's unit."""
        coef, scale = self._load_coef(tiles.context.backend, tiles.dtype)
        return compute_embedded_gradients(tiles, formula, points, rows, coef), scale

    def _load_rows(self, backend: Backend, dtype: DType) -> tuple[KernelContext, Rows]:
        """Return the model's samples, embedded once unless they exceed the budget."""
        if cached := self._device_cache.get(key := ("rows", backend.place, dtype)):
            context, rows = cached
            return replace(
                context, budget=replace(context.budget, backend=backend)
            ), rows
        X = self._device_cache.pop(("X", backend.place), self.X)
        budget = Budget.from_input(X, backend, self.max_memory)
        context = KernelContext.from_samples(X, self.indices, self.kernel, budget)
        rows = context.stream_rows(X, dtype, self.indices)
        if budget.is_streaming:  # streamed rows depend on this session
            return context, rows
        rows = rows.to_memory()
        if context.is_sparse and isinstance(self.kernel, FormulaKernel):
            rows = InvertedIndexRows(rows.points, rows.points_backend)
        self._device_cache[key] = cached = context, rows
        return cached

    def _load_coef(self, backend: Backend, dtype: DType) -> tuple[Array, Array]:
        """Return coefficients scaled to at most 1, for float32, and their scales."""
        if (key := ("coef", backend.place, dtype)) not in self._device_cache:
            scale = abs(self.coef).max(axis=0) + np.finfo(float).tiny
            parts = np.ascontiguousarray(self.coef / scale, dtype), scale
            self._device_cache[key] = tuple(map(backend.to_device, parts))
        return self._device_cache[key]

    @cached_property
    def _binary_model(self) -> Model | None:
        """The same function for binary inputs, if they have a faster kernel."""
        kernel = specialize_for_binary(self.kernel, self.X)
        return None if kernel is self.kernel else replace(self, kernel=kernel)

    @cached_property
    def _primal_model(self) -> Model | None:
        """The same function with one sample per output, if the kernel is linear."""
        if self.slopes is None:
            return None
        count = len(self.slopes)
        return replace(
            self, X=self.slopes, indices=np.arange(count), coef=np.eye(count)
        )


def compute_linear_slopes(X: HostArray, indices: Index, coef: HostArray) -> HostArray:
    """Return coefᵀ X[indices] for columns that sum to 0, so offsets in X cancel."""
    origin = X[indices[0]].astype(FLOAT64)
    chunks = split_range(len(indices), 2**18 // X.shape[1])
    return np.asarray(
        sum(coef[rows].T @ (X[indices[rows]] - origin) for rows in chunks)
    )
