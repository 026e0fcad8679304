"""Spares a short command the modules that its libraries import for features which we don't use."""

import importlib
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

#: oslo.config needs these only for options that are addresses.
UNUSED_BY_OSLO_CONFIG = ("netaddr", "rfc3986")


class NonImportingThread(threading.Thread):
    """A thread whose work imports none of the modules that may be deferred."""


class _Deferred(ModuleType):
    """`importlib`'s LazyLoader won't do: a second `import` of its module loads it, and it is not thread-safe."""

    def __getattr__(self, name: str) -> Any:
        _withdraw(self)
        return getattr(importlib.import_module(self.__name__), name)


@contextmanager
def deferring(*names: str) -> Iterator[None]:
    """What the block imports gets these modules only when it first uses them. Later imports are as ever.

    Nothing is deferred beside another thread: its import of such a module could fail as the stand-in is withdrawn.
    """
    others = set(threading.enumerate()) - {threading.current_thread()}
    alone = all(isinstance(thread, NonImportingThread) for thread in others)
    deferred = [sys.modules.setdefault(name, _Deferred(name)) for name in names] if alone else []
    try:
        yield
    finally:
        for module in deferred:
            _withdraw(module)


def _withdraw(module: ModuleType) -> None:
    if isinstance(module, _Deferred) and sys.modules.get(module.__name__) is module:
        sys.modules.pop(module.__name__, None)
