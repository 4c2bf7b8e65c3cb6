"""Runs the same tasks on this process's threads or on a Dask cluster. Results come in the tasks' order."""

import logging
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import metadata
from typing import Any, TypeVar

from data_utils.common.allocator import tune_for_deduplication
from data_utils.common.progress import with_progress
from data_utils.dedup import store
from data_utils.errors import DataError, summary_of

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Tasks = Sequence[tuple[Any, ...]]
_SECONDS_TO_CONNECT = 15
_BATCHES_PER_THREAD = 12  # scheduling a task takes longer than many of them do
# On one machine, Dask's watching of itself takes time from the workers.
_UNWATCHED = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}


class Runner:
    def __init__(self, threads: int | None = None) -> None:
        self.threads: int | None = threads or len(os.sched_getaffinity(0))

    def map(self, function: Callable[..., Result], tasks: Tasks, action: str, alone: bool = False) -> Iterator[Result]:
        """`alone` is for tasks that use a process's threads themselves."""
        return with_progress(self._results(function, tasks, alone), action, len(tasks), unit="tasks")

    def _results(self, function: Callable[..., Result], tasks: Tasks, alone: bool) -> Iterator[Result]:
        if alone or self.threads == 1 or len(tasks) < 2:
            yield from (function(*task) for task in tasks)
            return
        pool = ThreadPoolExecutor(self.threads)
        try:
            yield from pool.map(lambda task: function(*task), tasks)
        finally:
            pool.shutdown(cancel_futures=True)

    def check_reach(self, urls: Sequence[str]) -> None:
        """Raises unless the workers can read these."""


class DaskRunner(Runner):
    """Tasks write their files atomically, so the scheduler may repeat those of a worker that has died."""

    def __init__(self, client: Any, threads: int | None) -> None:
        self._client = client
        self.threads = threads

    def _results(self, function: Callable[..., Result], tasks: Tasks, alone: bool) -> Iterator[Result]:
        from distributed import KilledWorker

        threads = max(sum(self._client.nthreads().values()), 1)
        size = 1 if alone else max(len(tasks) // (_BATCHES_PER_THREAD * threads), 1)
        # A partial is opaque to Dask, which would search tuples and strings for keys of its own.
        batches = [
            partial(_run_batch, function, tasks[at : at + size], os.getpid()) for at in range(0, len(tasks), size)
        ]
        futures = self._client.map(operator.call, batches, pure=False)[::-1]
        try:
            while futures:
                yield from futures.pop().result()
        except KilledWorker:
            raise DataError(
                "One task ended several workers in a row, most likely for lack of memory. "
                "Give each worker more, and run the same command again: finished shards are kept."
            ) from None
        finally:
            self._client.cancel(futures)

    def check_reach(self, urls: Sequence[str]) -> None:
        try:
            versions = set(self._client.run(metadata.version, "d3-rlhf").values())
        except metadata.PackageNotFoundError:
            versions = {"none"}
        if others := versions - {metadata.version("d3-rlhf")}:
            raise DataError(f"Every worker needs d3-rlhf {metadata.version('d3-rlhf')}, but one has {others.pop()}.")
        for worker, missing in self._client.run(_missing, list(urls)).items():
            if missing:
                raise DataError(
                    f"The worker {worker} cannot see {missing[0]}. "
                    "The inputs, --work_dir and --index must have the same paths or URLs on every machine."
                )


def _run_batch(function: Callable[..., Result], tasks: Tasks, caller: int) -> list[Result]:
    if os.getpid() != caller:  # a cluster's workers may be threads of the caller
        tune_for_deduplication()
    return [function(*task) for task in tasks]


def _missing(urls: list[str]) -> list[str]:
    return [url for url in urls if not store.exists(url)]


@contextmanager
def open_runner(threads: int | None, workers: int | None, address: str | None) -> Iterator[Runner]:
    """Threads, a local cluster of `workers` processes, or the cluster at `address`."""
    if not workers and not address:
        yield Runner(threads)
        return
    import dask.config
    from distributed import Client

    with ExitStack() as stack:
        stack.enter_context(dask.config.set({} if address else _UNWATCHED))
        stack.callback(_restore_environment, dict(os.environ))
        target = address or stack.enter_context(local_cluster(workers or 1))
        try:
            client = stack.enter_context(Client(target, timeout=_SECONDS_TO_CONNECT, set_as_default=False))
        except (OSError, ValueError, TypeError) as error:
            cause = summary_of(error, address or "")
            raise DataError(f"No Dask scheduler answers at --cluster {address} ({cause}).") from None
        if not client.nthreads():
            logger.warning("The cluster has no workers yet. Waiting for one.")
            client.wait_for_workers(1)
        yield DaskRunner(client, max(len(os.sched_getaffinity(0)) // workers, 1) if workers else None)


def _restore_environment(before: dict[str, str]) -> None:
    """Dask sets its workers' variables, such as OMP_NUM_THREADS, in the process that starts them."""
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def local_cluster(workers: int) -> Any:
    """Left to its defaults, Dask serves a dashboard on every interface."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        protocol="tcp://",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,  # mapped work files would count against it
        silence_logs=logging.CRITICAL,
    )
