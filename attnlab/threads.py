"""Runs work outside the caller's JAX trace."""

import concurrent.futures
import threading
from collections.abc import Callable


def in_own_thread[T](work: Callable[[], T], seconds: float | None = None) -> T:
    """Calls `work` in a new thread, and waits for its result.

    JAX keeps its current trace and mesh for each thread, so `work` runs eagerly even if its caller is being traced.
    After `seconds`, this raises TimeoutError and abandons the thread.
    """
    future = concurrent.futures.Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future.result(seconds)
