"""Reports the progress of a fit to scikit-learn's callbacks."""

from collections.abc import Callable, Mapping
from typing import Any

from sklearn import get_config
from sklearn.utils.metadata_routing import process_routing


class Callbacks:
    """Reports a fit as one task, with a subtask for each epoch."""

    def __init__(
        self, estimator: Any, X: Any, y: Any, metadata: dict[str, Any]
    ) -> None:
        """``metadata`` holds the other arguments of ``fit``."""
        # Despite their names, these methods are scikit-learn's documented interface.
        self._task = estimator._init_callback_context(max_subtasks=estimator.max_iter)
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(estimator, "fit", **metadata).callback
        else:
            routed = estimator._get_manual_callback_params(metadata["sample_weight"])
        self._begin, self._end = (
            {"estimator": estimator, "X": X, "y": y, "metadata": routed[hook]}
            for hook in ("on_fit_task_begin", "on_fit_task_end")
        )
        self._task.call_on_fit_task_begin(**self._begin)

    def report_epoch(self, build_attributes: Callable[[], Mapping[str, Any]]) -> bool:
        """Return whether a callback wants the fit to stop."""
        epoch = self._task.subcontext(task_name="epoch")
        epoch.call_on_fit_task_begin(**self._begin)
        return bool(
            epoch.call_on_fit_task_end(
                **self._end, reconstruction_attributes=build_attributes
            )
        )

    def report_end(self) -> None:
        self._task.call_on_fit_task_end(**self._end, reconstruction_attributes={})
