"""Runs work outside the caller's JAX trace."""

import concurrent.futures
import threading
from collections.abc import Callable


def in_own_thread[T](work: Callable[[], T], seconds: float | None = None) -> T:
    """JAX keeps its traces and its mesh for each thread, so `work` runs outside any that its caller is in.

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
