"""A lazy `map` that runs ahead in threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[T, U](function: Callable[[T], U], inputs: Iterable[T], workers: int, depth: int) -> Iterator[U]:
    """Yield results in order, with up to `depth` of them computed before they are requested."""
    pool = ThreadPoolExecutor(workers)
    try:
        pending: deque[Future[U]] = deque()
        for value in inputs:
            pending.append(pool.submit(function, value))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
