"""Work that may hang, and so must not hold up its caller or the process's exit."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_AT_ONCE = 4


def start(name: str, work: Callable[[], T]) -> Future[T]:
    """In a daemon thread: an executor's threads are joined at exit."""
    done: Future[T] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return done


def some_at_once(works: Mapping[str, Callable[[], T]], deadline_s: float = math.inf) -> list[Future[T]]:
    """By name. Returns those that have ended by the deadline, which is on the monotonic clock."""

    def left_s() -> float | None:
        return None if deadline_s == math.inf else max(0, deadline_s - time.monotonic())

    started: list[Future[T]] = []
    running: set[Future[T]] = set()
    for name, work in works.items():
        if len(running) >= _AT_ONCE:
            running = futures.wait(running, left_s(), futures.FIRST_COMPLETED).not_done
        if left_s() != 0:
            started.append(start(name, work))
            running.add(started[-1])
    futures.wait(running, left_s())
    return [each for each in started if each.done()]
