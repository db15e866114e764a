"""What the estimators do once fitted: hold a model, evaluate it, and be saved."""

import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import BaseEstimator

from .._arrays import (
    FLOAT64,
    Array,
    DType,
    HostArray,
    Index,
    InputMatrix,
    get_float_dtype,
    split_range,
)
from .._model import ChecksumGuard, Model
from .._operator import format_bytes, get_row_bytes
from .._preprocessing import pull_back_to_angles
from .._uncertainty import Calibrator, create_posterior
from ..backends import Backend, CupyBackend, NumpyBackend, is_device_array, move_to_host
from .backend_choice import choose_backend
from .fit_result import FitResult
from .fitting import build_calibrator
from .importances import measure_permutation_changes
from .inputs import read_queries
from .kernel_choice import has_native_formula
from .methods import dispatch_prediction
from .parameters import is_among, parse_max_memory
from .pickling import decode_attributes, encode_attributes
from .state import FittedState

_MAX_FLOAT64_BATCH = 256
_CHUNK_BYTES = 2**28
_MAX_SERIAL_LOCAL_BATCH, _LOCAL_COST_FACTOR = 16, 256
_TREE_ACCURACY = 1e-6


class FittedEstimator(BaseEstimator):
    """Holds a fitted state, and builds the model from it when needed."""

    backend: Any
    dtype: Any
    max_memory: int | str
    X_fit_: InputMatrix
    dual_coef_: HostArray
    intercept_: Any
    support_: Index
    dtype_: DType
    tol_: float
    _state: FittedState
    # Not saved. It is filled in place, since predicting may set no attribute.
    _cache: dict[str, Any]

    @dispatch_prediction
    def predict_gradient(self, X: ArrayLike) -> Array:
        """Differentiate the fitted function, or ``decision_function``, at each sample.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The samples.

        Returns
        -------
        gradient : array of shape (n_samples, [n_outputs,] n_features)
            In the units of ``X`` and of the targets. At a training sample, where the
            Laplace kernel has a cusp, that sample's own term counts as 0.
        """
        X, model = read_queries(self, X), self._model
        dtype = self._choose_dtype(X)
        if model.kernel.has_cusp and is_among(self.dtype, ("auto",)):
            dtype = FLOAT64  # float32 cannot resolve the direction to a close sample

        def compute_gradients(chunk: InputMatrix, backend: Backend) -> Array:
            return model.compute_gradients(chunk, backend, dtype).astype(
                get_float_dtype(X)
            )

        width = model.coef.shape[1] * X.shape[1]
        _require_memory_for_result(X, width)
        # An L1 gradient takes a pass over the kernel for each feature.
        pass_count = (
            X.shape[1] if getattr(model.kernel, "pairing", "") == "cityblock" else 1
        )
        gradients = self._map_chunks(
            X,
            compute_gradients,
            width + X.shape[1],
            sparse.issparse(self.X_fit_),
            pass_count,
        )
        return self._convert_gradients(gradients, X)

    def _convert_gradients(self, gradients: Array, features: InputMatrix) -> Array:
        """Convert gradients in the model's ``features`` to those in the user's X."""
        backend = CupyBackend() if is_device_array(gradients) else NumpyBackend()
        if columns := self._state.columns:
            is_ordered = np.array([kind != "category" for kind in columns.kinds])
            gradients = gradients[..., : len(is_ordered)] * backend.to_device(
                is_ordered
            )
        if self._state.is_spherical:
            gradients = backend.to_device(
                pull_back_to_angles(*map(move_to_host, (features, gradients)))
            )
        return gradients.astype(get_float_dtype(features), copy=False).reshape(
            len(gradients), *self.dual_coef_.shape[1:], -1
        )

    @property
    def feature_importances_(self) -> HostArray:
        """Each column's fraction of the permutation importance."""
        if "feature_importances_" in vars(self):
            return np.asarray(vars(self)["feature_importances_"])
        if not hasattr(self, "metric_"):
            raise AttributeError(
                'feature_importances_ requires a fit with metric="learn" or '
                'bandwidth="learn".'
            )
        changes = self._get_permutation_changes()
        if self._state.task == "regression":  # whose outputs may differ in unit
            changes = changes / changes.sum(axis=0).clip(1e-300)
        return np.asarray(changes.sum(axis=1) / (changes.sum() or 1))

    def _get_permutation_changes(self) -> HostArray:
        model, columns = self._model, self._state.columns
        assert columns is not None
        if "permutation_changes" not in self._cache:
            self._cache["permutation_changes"] = measure_permutation_changes(
                lambda X: model.trend.estimate_targets(self._evaluate(X)),
                model.X,
                model.indices,
                columns.sources,
            )
        return np.asarray(self._cache["permutation_changes"])

    def _set_fitted_attributes(self, result: FitResult) -> None:
        self._state = state = result.state
        self.X_fit_, self.support_ = state.X_fit, state.support
        self.dual_coef_, self.intercept_ = state.dual_coef, state.intercept
        self.__dict__.update(result.attributes)
        self._cache = (
            {} if state.indices is None else {"guard": ChecksumGuard(state.X_fit)}
        )
        if result.factored_samples:
            self._cache["factored_samples"] = result.factored_samples
        if result.device_copy:
            self._model.cache_device_copy(*result.device_copy)

    @property
    def _model(self) -> Model:
        """The fitted function. It follows the attributes, if users assign to them."""
        if (guard := self._cache.get("guard")) and guard.X is self.X_fit_:
            guard.verify_samples()
        sources = (self.X_fit_, self.dual_coef_, self.intercept_, self.max_memory)
        known, model = self._cache.get("model", ((), None))
        if model and all(map(operator.is_, known, sources, strict=True)):
            return model
        # A change in place would leave the cache stale. Assignment works.
        self.dual_coef_.flags.writeable = False
        state = replace(self._state, intercept=self.intercept_, support=self.support_)
        if self.X_fit_ is not state.X_fit or self.dual_coef_ is not state.dual_coef:
            state = replace(
                state,
                X_fit=self.X_fit_,
                dual_coef=self.dual_coef_,
                indices=None,
                slopes=None,
            )
        accuracy = is_among(self.dtype, ("auto",)) * min(
            self.tol_ / 4 or 1, _TREE_ACCURACY
        )
        model = state.build_model(parse_max_memory(self.max_memory), accuracy)
        if known:
            self._cache.pop("calibrator", None)
        self._cache["model"] = sources, model
        return model

    @property
    def _calibrator(self) -> Calibrator:
        state, model = self._state, self._model
        if state.posterior_data is None:
            raise ValueError(
                "This model was saved by an earlier version, which did not keep what "
                "probabilities and error bars need. Fit it again."
            )
        if "calibrator" not in self._cache:
            if self.X_fit_ is not state.X_fit or self.dual_coef_ is not state.dual_coef:
                model = state.build_model(model.max_memory)
            factored = self._cache.get("factored_samples")
            # Another thread may have been first.
            self._cache.setdefault(
                "calibrator",
                build_calibrator(
                    state,
                    create_posterior(
                        model, state.posterior_data, factored and factored.factor.lower
                    ),
                ),
            )
        return self._cache["calibrator"]

    def _evaluate(
        self, X: InputMatrix, postprocess: Callable[[Array], Array] | None = None
    ) -> Array:
        """Return the function's values at validated samples, optionally transformed."""
        model, shape, dtype = (
            self._model,
            self.dual_coef_.shape[1:],
            self._choose_dtype(X),
        )

        def evaluate(chunk: InputMatrix, backend: Backend) -> Array:
            values = model.evaluate(chunk, backend, dtype).reshape(-1, *shape)
            values = values.astype(get_float_dtype(X), copy=False)
            return postprocess(values) if postprocess else values

        return self._map_chunks(
            X,
            evaluate,
            model.coef.shape[1] + len(model.trend.coef) // 2 + self._embedded_width,
        )

    @property
    def _embedded_width(self) -> int:
        """The working values per sample of a local model, which embeds whole chunks."""
        return (
            4 + get_row_bytes(self.X_fit_) // 16 if self._state.local_expansion else 0
        )

    def _choose_dtype(self, X: InputMatrix) -> DType:
        """Evaluate small float64 batches in float64, for finite differences."""
        is_small = X.shape[0] <= _MAX_FLOAT64_BATCH and get_float_dtype(X) == FLOAT64
        return FLOAT64 if is_small and is_among(self.dtype, ("auto",)) else self.dtype_

    def _map_chunks(
        self,
        X: InputMatrix,
        function: Callable[[InputMatrix, Backend], Array],
        width: int,
        is_host_only: bool = False,
        pass_count: int = 1,
    ) -> Array:
        """Apply a function that computes ``width`` values per sample, in chunks."""
        count, size = X.shape[0], len(self.support_)
        session: AbstractContextManager[Backend]
        if self._state.local_expansion and not is_host_only:
            # Routing has loaded Numba already, so smaller jobs gain from it too.
            entries = (
                count
                * self._model.term_count
                * (_LOCAL_COST_FACTOR if count > _MAX_SERIAL_LOCAL_BATCH else 1)
            )
            session, function = (
                NumpyBackend().prediction_session(entries, X.shape[1]),
                partial(_call_on_host, function),
            )
        elif is_host_only:
            session = NumpyBackend().session(size * (count + size // 2), X.shape[1])
        else:
            is_native = not sparse.issparse(self.X_fit_) and has_native_formula(
                self._state.kernel_spec["kernel"]
            )
            backend = choose_backend(self.backend, X, size, is_native, is_fitting=False)
            session = backend.prediction_session(pass_count * count * size, X.shape[1])
        memory = min(parse_max_memory(self.max_memory) or _CHUNK_BYTES, _CHUNK_BYTES)
        chunks = split_range(count, memory // (48 * width))
        with session as session_backend:
            gpu = CupyBackend() if is_device_array(X) else None
            transfer = gpu.to_device if gpu else session_backend.to_host
            if len(chunks) == 1:
                return transfer(function(X, session_backend))
            out = None
            for chunk in chunks:
                part = transfer(function(X[chunk], session_backend))
                if out is None:
                    out = (gpu.xp if gpu else np).empty(
                        (count, *part.shape[1:]), part.dtype
                    )
                out[chunk] = part
            return out

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "dual_coef_")

    def __getstate__(self) -> dict[str, Any]:
        attributes = dict(super().__getstate__())
        if guard := attributes.pop("_cache", {}).get("guard"):
            guard.verify_samples()
        return encode_attributes(attributes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes = decode_attributes(state)
        if "_state" in attributes:
            attributes["_cache"] = {}
        super().__setstate__(attributes)


def _call_on_host(
    function: Callable[[InputMatrix, Backend], Array], X: InputMatrix, host: Backend
) -> Array:
    return function(move_to_host(X), host)


def _require_memory_for_result(X: InputMatrix, width: int) -> None:
    """Raise at once for a gradient that cannot be allocated."""
    size = X.shape[0] * width * get_float_dtype(X).itemsize
    backend = CupyBackend() if is_device_array(X) else NumpyBackend()
    if size > _CHUNK_BYTES and size > (free := backend.free_memory()):
        raise ValueError(
            f"The gradient of {X.shape[0]:,} samples has {width:,} values each and "
            f"requires {format_bytes(size)}, but {format_bytes(free)} is free. Call "
            "predict_gradient on smaller batches."
        )
