"""The bar that ``verbose=1`` shows, and that "auto" shows for long interactive fits."""

import multiprocessing
import sys
import threading
from math import ceil, log
from time import perf_counter
from typing import Any, Self

lazy from tqdm.auto import tqdm

from .._solvers import SolverOptions
from .history import EpochMetrics

_FORMAT = (
    "{desc}: {percentage:3.0f}%|{bar}| epoch {n:.1f}/{total_fmt} "
    "[{elapsed}<{remaining}{postfix}]"
)
_TYPICAL_EPOCH_COUNT = 7
_LONG_FIT_SECONDS = 60
_MIN_MEASURED_SECONDS = 5  # before which set-up would distort the estimate
_ADVICE = (
    "This exact fit takes time quadratic in the samples; n_neighbors=1000 is linear."
)


class ProgressBar:
    """Counts epochs toward the number that the residual's rate so far implies."""

    def __init__(
        self,
        options: SolverOptions,
        verbose: int | str,
        fixed_epoch_count: int | None = None,
        suggests_neighbors: bool = False,
    ) -> None:
        self._tol, self._max_iter = options.tol, options.max_iter
        self._is_fixed = bool(fixed_epoch_count or not self._tol)
        self._total = fixed_epoch_count or (
            min(self._max_iter, _TYPICAL_EPOCH_COUNT) if self._tol else self._max_iter
        )
        self._epoch_count, self._start_time = 0, perf_counter()
        self._is_automatic = verbose == "auto" and _is_interactive()
        self._suggests_neighbors = suggests_neighbors
        self._first_update: tuple[float, float] | None = None
        self._bar: Any = None
        if verbose not in (0, "auto"):
            self._open_bar(0)

    def update_fraction(self, fraction: float) -> None:
        progress = self._epoch_count + fraction
        if self._bar is not None:
            self._bar.update(max(progress - self._bar.n, 0))
        elif self._is_automatic and self._is_long(progress):
            if self._suggests_neighbors:
                print(_ADVICE, file=sys.stderr)
            self._open_bar(progress)

    def update_epoch(self, metrics: EpochMetrics) -> None:
        self._epoch_count, residual = int(metrics["epoch"]), metrics["residual"]
        if not self._is_fixed:
            expected = self._max_iter
            if self._tol < residual < 1:
                expected = ceil(self._epoch_count * log(self._tol) / log(residual))
            elif residual <= self._tol:
                expected = self._epoch_count
            self._total = min(max(expected, self._epoch_count + 1), self._max_iter)
        if self._bar is not None:
            self._bar.total, self._bar.n = self._total, self._epoch_count
            self._bar.set_postfix_str(f"residual {residual:.1e}")
        elif residual > self._tol:
            self.update_fraction(0)

    def _is_long(self, progress: float) -> bool:
        """Return whether the rate since the first update implies a long fit."""
        now = perf_counter()
        first_time, first_progress = self._first_update = self._first_update or (
            now,
            progress,
        )
        if now - first_time < _MIN_MEASURED_SECONDS or progress <= first_progress:
            return False
        remaining = (
            (self._total - progress) * (now - first_time) / (progress - first_progress)
        )
        return now - self._start_time + remaining > _LONG_FIT_SECONDS

    def _open_bar(self, progress: float) -> None:
        self._bar = tqdm(
            desc="Fitting",
            total=self._total,
            initial=progress,
            bar_format=_FORMAT,
            miniters=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.total = self._bar.n = self._epoch_count
            self._bar.close()


def _is_interactive() -> bool:
    """Return whether this is the main thread of a terminal or of a notebook."""
    stream = type(sys.stderr).__module__
    return (
        (stream.startswith("ipykernel") or bool(sys.stderr and sys.stderr.isatty()))
        and multiprocessing.parent_process() is None
        and threading.current_thread() is threading.main_thread()
    )
