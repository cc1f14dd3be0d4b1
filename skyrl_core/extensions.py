"""The user's own functions and classes, which the config names as `module:name`."""

import pkgutil
from typing import Any

from skyrl_core.errors import UserError


def load_extension(key: str, path: str) -> Any:
    try:
        found = pkgutil.resolve_name(path)
    except Exception as error:  # importing runs the module
        raise UserError(f"{key}={path} cannot be loaded: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise UserError(f"{key}={path} is not a function or a class; write it as module:name")
    return found
