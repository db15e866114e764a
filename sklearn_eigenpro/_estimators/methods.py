"""What every method that takes new samples has in common."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import is_classifier
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.validation import check_is_fitted
lazy from dask.delayed import delayed

from ..backends import is_device_array, move_to_host


class HostScoreMixin:
    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the accuracy of a classifier, or the R² of a regressor.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
            The test samples.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Their true targets.
        sample_weight : array-like of shape (n_samples,), default=None
            Their weights.

        Returns
        -------
        score : float
            Computed on the host, wherever the arguments are.
        """
        estimator: Any = self
        metric = accuracy_score if is_classifier(estimator) else r2_score
        return metric(
            move_to_host(y),
            move_to_host(estimator.predict(X)),
            sample_weight=move_to_host(sample_weight),
        )


def use_device_of(X: Any) -> AbstractContextManager[Any]:
    """Make the GPU that holds X the current one, if X is on a GPU."""
    return X.device if is_device_array(X) else nullcontext()


def snapshot_estimator[Estimator](estimator: Estimator) -> Estimator:
    """Return a view of a fitted estimator. A later fit does not change it."""
    model = object.__new__(type(estimator))
    model.__dict__ = estimator.__dict__  # which a fit replaces as a whole
    if "dual_coef_" not in model.__dict__:
        check_is_fitted(model)
    return model


def dispatch_prediction[Method: Callable[..., Any]](method: Method) -> Method:
    """Run a method on one fitted state throughout, and lazily on a Dask array."""

    @wraps(method)
    def wrapper(estimator: Any, X: Any, *args: Any, **kwargs: Any) -> Any:
        model = snapshot_estimator(estimator)
        if kwargs.get("return_cov") or not (
            hasattr(X, "dask") and hasattr(X, "map_blocks") and X.ndim == 2
        ):
            with use_device_of(X):
                return method(model, X, *args, **kwargs)
        example = method(model, np.ones((1, X.shape[1]), X.dtype), *args, **kwargs)
        is_pair = isinstance(example, tuple)
        empty = (np.stack(example, axis=-1) if is_pair else example)[:0]
        chunked = X.rechunk({1: -1})
        result = chunked.map_blocks(
            partial(_predict_block, name=method.__name__, args=args, kwargs=kwargs),
            delayed(copy.copy(model), traverse=False),
            empty,
            drop_axis=1 if empty.ndim == 1 else [],
            new_axis=list(range(2, empty.ndim)) or None,
            chunks=(chunked.chunks[0], *empty.shape[1:]),
            meta=empty,
        )
        return (result[..., 0], result[..., 1]) if is_pair else result

    return cast(Method, wrapper)


def _predict_block(
    block: Any, model: Any, empty: Any, name: str, args: Any, kwargs: Any
) -> Any:
    result = getattr(model, name)(block, *args, **kwargs) if len(block) else empty
    return np.stack(result, axis=-1) if isinstance(result, tuple) else result
