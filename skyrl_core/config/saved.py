"""The config that a run has saved, as a later command reads it."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from pydantic import ValidationError

from skyrl_core.config.load import _explain, _key_of, _quoted_if_needed
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError


def change_config(saved: dict[str, Any], arguments: Sequence[str]) -> Config:
    """With overrides, and without the checks that only training needs."""
    try:
        for argument in arguments:
            key, equals, value = argument.lstrip("+").partition("=")
            if not equals:
                raise UserError(f"Expected KEY=VALUE, but got {argument!r}")
            *sections, name = key.split(".")
            section = reduce(lambda parent, child: parent.setdefault(child, {}), sections, saved)
            section[name] = OverridesParser.create().parse_override(f"key={_quoted_if_needed(key, value)}").value()
        return Config.model_validate(saved)
    except (HydraException, AttributeError, TypeError):
        raise UserError(f"{argument} is not a setting and its value") from None
    except ValidationError as error:
        raise UserError("\n".join({_key_of(each): _explain(each) for each in error.errors()}.values())) from None
