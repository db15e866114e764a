"""``DaskBackend``, and the remote calls to its workers."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple
from uuid import uuid4

lazy from distributed import Client, get_worker, secede

from .._memory import get_worker_headroom
from .._protocol import Backend
from ..cpu.backend import NumpyBackend
from ..cuda.backend import CupyBackend

_WAIT_FOR_WORKERS_SECONDS = 30

# Keyed by address and kept outside the backend, so that pickles hold no private keys.
_CREDENTIALS: dict[str, Any] = {}


class DaskBackend(NumpyBackend):
    """Shards the training samples over the workers of a ``dask.distributed`` cluster.

    Only the scheduler's address is stored, so estimators with this backend can be
    cloned and pickled. The client's TLS credentials stay in this process and are
    never pickled. The fitted model is local and predicts without the cluster.

    Parameters
    ----------
    client : distributed.Client or str
        A client, or its scheduler's address.
    workers : Backend, default=None
        Each worker's backend. None selects CuPy if a GPU is usable, otherwise NumPy.
    """

    name = "dask"

    def __init__(self, client: Any, workers: Backend | None = None) -> None:
        self.address = client if isinstance(client, str) else client.scheduler.address
        self.workers = workers
        if not isinstance(client, str):
            _CREDENTIALS[self.address] = client.security

    def __repr__(self) -> str:
        return f"DaskBackend({self.address!r})"

    @contextmanager
    def session(self, entries: int, features: int) -> Iterator[Backend]:
        security = _CREDENTIALS.get(self.address)
        with suppress(ValueError):  # raised unless the fit runs in a Dask task
            security = security or get_worker().security
        with ExitStack() as stack:
            client = Client(self.address, set_as_default=False, security=security)
            stack.enter_context(client)
            cluster = _DaskCluster(
                client, partial(_open_worker_session, self.workers, entries, features)
            )
            stack.callback(cluster.close)
            session_backend = stack.enter_context(super().session(entries, features))
            session_backend.name, session_backend.cluster = self.name, cluster
            yield session_backend


class _DaskCluster:
    """The ``Cluster`` of the workers that were connected when the fit started.

    Calls deliberately bypass the task graph. A shard has state, and if its worker were
    lost, Dask would silently recreate it without that state on another worker.
    """

    def __init__(self, client: Any, open_backend: Callable[[], Any]) -> None:
        self._client = client
        self._open_backend = open_backend
        self._fit_id = uuid4().hex
        self._keepalive_tasks: list[Any] = []
        if not client.nthreads():  # an adaptive cluster starts a worker for a task
            self._keepalive_tasks.append(client.submit(_keep_worker_busy, pure=False))
            client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS_SECONDS)
        self._addresses = sorted(client.nthreads())
        self._keepalive_tasks += [
            client.submit(_keep_worker_busy, workers=[address], pure=False)
            for address in self._addresses
        ]
        self.size = len(self._addresses)
        self._executor = ThreadPoolExecutor(self.size, "sklearn_eigenpro")

    def place(self, factory: Callable[..., Any], *arguments: Any) -> None:
        addresses = self._addresses
        self._run_on_workers(
            addresses, _create_actor, self._open_backend, addresses, factory, arguments
        )

    def broadcast(self, method: str, *arguments: Any) -> list[Any]:
        return self._run_on_workers(self._addresses, _call_actor, method, arguments)

    def call(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        def call_worker(address: str, worker_arguments: tuple[Any, ...]) -> Any:
            return self._run_on_workers(
                [address], _call_actor, method, worker_arguments
            )[0]

        return list(self._executor.map(call_worker, self._addresses, arguments))

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        with suppress(OSError):  # the scheduler may be unreachable
            self._client.run(_delete_actor, self._fit_id, on_error="ignore")
            self._client.cancel(self._keepalive_tasks)

    def _run_on_workers(
        self, addresses: list[str], function: Any, *arguments: Any
    ) -> list[Any]:
        try:
            # Checking first avoids a connection timeout.
            if missing := set(addresses) - set(self._client.nthreads()):
                raise OSError(f"{missing.pop()} has left the cluster")
            results = self._client.run(
                function, self._fit_id, *arguments, workers=addresses
            )
        except OSError as error:
            raise ConnectionError(
                f"Lost a Dask worker ({error}). The last finished epoch is kept: set "
                "warm_start=True and call fit again to resume."
            ) from error
        for result in results.values():
            if isinstance(result, _RemoteError):
                raise result.error
        return [results[address] for address in addresses]


class _RemoteError(NamedTuple):
    """An ``OSError`` of the computation, as distinct from a connection failure."""

    error: OSError


class _Actor:
    """One fit's state on one worker, with a dedicated thread for its calls."""

    def __init__(self) -> None:
        self.executor = ThreadPoolExecutor(1, "sklearn_eigenpro")
        self.resources = ExitStack()
        self.instance: Any = None

    async def run(self, function: Callable[[], Any]) -> Any:
        # The event loop must stay free to respond to the scheduler.
        try:
            return await asyncio.wrap_future(self.executor.submit(function))
        except OSError as error:
            return _RemoteError(error)

    def release_instance(self) -> None:
        self.instance = None
        self.resources.close()


_ACTORS: dict[tuple[str, str], _Actor] = {}


@contextmanager
def _open_worker_session(
    backend: Backend | None, entries: int, features: int, rank: int
) -> Iterator[Backend]:
    """Open the backend session of worker ``rank``, on its own GPU if it uses CuPy."""
    if backend is None:
        backend = (
            NumpyBackend() if CupyBackend().get_unavailable_reason() else CupyBackend()
        )
    with ExitStack() as stack:
        if isinstance(backend, CupyBackend):
            stack.enter_context(backend.device(rank))
        stack.callback(backend.release)
        yield stack.enter_context(backend.session(entries, features))


def _keep_worker_busy() -> None:
    """Run until canceled, so that the scheduler counts this worker as busy."""
    worker = get_worker()
    task = worker.state.tasks[worker.get_current_task()]
    secede()
    while task.state != "cancelled" and worker.status.name in ("running", "paused"):
        time.sleep(0.05)


async def _create_actor(
    fit_id: str,
    open_backend: Any,
    addresses: list[str],
    factory: Any,
    arguments: Any,
    dask_worker: Any,
) -> Any:
    actor = _ACTORS.setdefault((fit_id, dask_worker.address), _Actor())
    rank = addresses.index(dask_worker.address)

    def build_instance() -> None:
        actor.release_instance()
        backend = actor.resources.enter_context(open_backend(rank))
        if backend.hardware.on_host:
            free_bytes = int(
                min(backend.free_memory(), get_worker_headroom(dask_worker))
            )
            backend.free_memory = lambda: free_bytes
        actor.instance = factory(backend, rank, *arguments)

    return await actor.run(build_instance)


async def _call_actor(
    fit_id: str, method: str, arguments: Any, dask_worker: Any
) -> Any:
    actor = _ACTORS.get((fit_id, dask_worker.address))
    if actor is None:
        raise OSError("the worker has restarted")
    return await actor.run(lambda: getattr(actor.instance, method)(*arguments))


async def _delete_actor(fit_id: str, dask_worker: Any) -> None:
    if actor := _ACTORS.pop((fit_id, dask_worker.address), None):
        await actor.run(actor.release_instance)
        actor.executor.shutdown()
