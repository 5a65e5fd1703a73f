"""Worker threads. Each gets a share of PyTorch's threads, so that together they do not oversubscribe the CPU."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock, Thread

import torch

_MAX_WORKER_COUNT = 16
_MAX_BATCH_WORKER_COUNT = 4  # more would contend for the GIL
_THREAD_COUNT_LOCK = Lock()


def get_worker_count() -> int:
    return min(torch.get_num_threads(), _MAX_WORKER_COUNT)


def get_batch_worker_count(device: torch.device) -> int:
    """Return how many batches to run concurrently. Cores that share one batch idle during its small operations."""
    thread_count = torch.get_num_threads() if device.type == "cpu" else 1
    return max(count for count in range(1, _MAX_BATCH_WORKER_COUNT + 1) if thread_count % count == 0)


def map_prefetched[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` in worker threads: in order, with a bounded prefetch, so that memory stays constant."""
    if isinstance(items, Sized) and len(items) == 1:  # faster on all threads, and without a pool
        yield from map(function, items)
        return
    worker_count = get_worker_count()
    pending: deque[Future[Result]] = deque()
    pool = _create_pool(worker_count)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], worker_count: int
) -> list[Result]:
    """`map` in `worker_count` threads. The remainder that would leave a worker idle runs last, in this thread."""
    parallel_count = len(items) - len(items) % worker_count if worker_count > 1 else 0
    with _create_pool(worker_count) as pool:
        results = list(pool.map(function, items[:parallel_count]))
    return results + [function(item) for item in items[parallel_count:]]


def _create_pool(worker_count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(
        worker_count, initializer=_set_worker_thread_count, initargs=(torch.get_num_threads() // worker_count,)
    )


def _set_worker_thread_count(count: int) -> None:
    """`torch.set_num_threads` also sets the default for new threads, which a temporary thread then restores."""
    with _THREAD_COUNT_LOCK:
        restore = Thread(target=torch.set_num_threads, args=[torch.get_num_threads()])
        torch.set_num_threads(count)
        restore.start()
        restore.join()
