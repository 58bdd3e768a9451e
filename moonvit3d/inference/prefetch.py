"""Runs a generator on a thread, a bounded step ahead of its consumer."""

import atexit
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from queue import Empty, Queue
from typing import TypeVar

Item = TypeVar("Item")
_STOP_TIMEOUT_SECONDS = 5  # a thread that is waiting for a camera cannot be interrupted; it ends with its next frame


def prefetch(items: Generator[Item, None, None], stopping: threading.Event) -> Generator[Item, None, None]:
    """At most two items exist beyond the one being consumed.

    When the consumer stops, `stopping` is set. A producer that works long between items should look at it.
    """
    queue: Queue[tuple[Item] | BaseException | None] = Queue(maxsize=1)

    def produce() -> None:
        try:
            with closing(items):
                for item in items:
                    queue.put((item,))
                    if stopping.is_set():
                        return
            outcome = None
        except BaseException as error:
            outcome = error
        if not stopping.is_set():
            queue.put(outcome)

    def stop() -> None:
        stopping.set()
        with suppress(Empty):
            queue.get_nowait()  # makes room for the one `put` that may still come
        if thread is not threading.current_thread():  # the garbage collector can run this on any thread
            thread.join(_STOP_TIMEOUT_SECONDS)

    thread = threading.Thread(target=produce, name="moonvit3d-decode", daemon=True)
    thread.start()
    atexit.register(stop)  # a decoder that is still running would crash the interpreter as it shuts down
    try:
        while (message := queue.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            yield message[0]
    finally:
        atexit.unregister(stop)
        stop()
