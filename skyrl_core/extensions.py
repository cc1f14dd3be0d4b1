"""The user's own functions and classes, which the config names as `module:name`."""

import asyncio
import pkgutil
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any

from skyrl_core.errors import UserError


def is_import_path(name: str) -> bool:
    return ":" in name or "." in name


def load_extension(key: str, path: str) -> Any:
    try:
        found = pkgutil.resolve_name(path)
    except Exception as error:  # importing runs the module
        raise UserError(f"{key}={path} cannot be loaded: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise UserError(f"{key}={path} is not a function or a class; write it as module:name")
    return found


async def in_own_thread[T](function: Callable[..., T], *arguments: Any) -> T:
    """A user's function may hang, and must then hold no thread of the pool that writes groups and ends sandboxes."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*arguments))
            except BaseException as error:  # `sys.exit` would end the worker, and a `StopIteration` would never arrive
                travels = isinstance(error, Exception) and not isinstance(error, StopIteration)
                result.set_exception(error if travels else RuntimeError(repr(error)))

    Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
