"""A thread pool whose workers each use a single-threaded BLAS."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from joblib import cpu_count
from threadpoolctl import ThreadpoolController


@cache
def _get_blas_controller() -> Any:
    return ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """Limits BLAS to one thread while jobs run.

    The limit is process-wide with some libraries, and thread-local with MKL and OpenMP.
    A job therefore sets and removes a limit only if its thread has none yet.
    """

    def __init__(self) -> None:
        self.job_count = 0
        self._lock = threading.Lock()
        self._limits: dict[Any, int] = {}  # limiter -> previous thread count

    @contextmanager
    def acquire_limit(self) -> Iterator[int]:
        """Limit BLAS to one thread, and yield its previous thread count."""
        limit = None
        with self._lock:
            counts = [
                library.num_threads
                for library in _get_blas_controller().lib_controllers
            ]
            if max(counts, default=1) > 1:
                limit = _get_blas_controller().limit(limits=1).__enter__()
                self._limits[limit] = count = min(counts)
                # threadpoolctl ignores the limit if another thread has set a
                # process-wide one. BLAS then stays parallel, so no pool is started.
                if any(
                    library.num_threads > 1
                    for library in _get_blas_controller().lib_controllers
                ):
                    count = 1
            else:
                count = min(
                    self._limits.values(),
                    default=1 if counts else _get_default_thread_count(),
                )
            self.job_count += 1
        try:
            yield count
        finally:
            with self._lock:
                self.job_count = max(self.job_count - 1, 0)
                if self._limits.pop(limit, None):
                    limit.__exit__(None, None, None)  # type: ignore[union-attr]

    def reset_after_fork(self) -> None:
        """Remove the limits in a forked child, where their jobs never finish."""
        self._lock, self.job_count = threading.Lock(), 0
        while self._limits:
            with self._limits.popitem()[0]:
                pass


_BLAS_LIMIT = _BlasLimit()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_BLAS_LIMIT.reset_after_fork)


def count_running_jobs() -> int:
    """Count the fits and predictions that are running in this process."""
    return _BLAS_LIMIT.job_count


def _get_default_thread_count() -> int:
    """Return the thread count for a BLAS that threadpoolctl cannot detect."""
    for name in ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"):
        if os.environ.get(name, "").isdigit():
            return max(int(os.environ[name]), 1)
    return int(cpu_count())


def _limit_current_thread() -> None:
    for library in _get_blas_controller().lib_controllers:
        if getattr(library, "threading_layer", None) != "pthreads":
            library.set_num_threads(1)


class ThreadPool:
    """An order-preserving parallel map. Nested maps run serially."""

    def __init__(
        self, count: int = 1, executor: ThreadPoolExecutor | None = None
    ) -> None:
        self.count = count
        self._executor = executor
        self._owner_thread = threading.get_ident()

    @property
    def available(self) -> int:
        """The number of threads that a map from the calling thread would use."""
        return self.count if threading.get_ident() == self._owner_thread else 1

    def map[Item, Result](
        self, task: Callable[[Item], Result], items: Sequence[Item], ahead: int = 0
    ) -> Iterator[Result]:
        if self._executor is None or self.available == 1 or len(items) == 1:
            yield from map(task, items)
            return
        error_state: Any = np.geterr()  # NumPy's error state is thread-local

        def run_task(item: Item) -> Result:
            with np.errstate(**error_state):
                return task(item)

        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self._executor.submit(run_task, item))
            if len(pending) > (ahead or 4 * self.count):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def replace_blas_threads(parallel: bool) -> Iterator[ThreadPool]:
    """Limit BLAS to one thread, and yield a pool of its previous thread count."""
    with _BLAS_LIMIT.acquire_limit() as count:
        if count == 1 or not parallel:
            yield ThreadPool()
            return
        executor = ThreadPoolExecutor(count, "sklearn_eigenpro", _limit_current_thread)
        try:
            yield ThreadPool(count, executor)
        finally:
            executor.shutdown(cancel_futures=True)
