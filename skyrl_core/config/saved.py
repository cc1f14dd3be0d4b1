"""The config that a run has saved, as a later command reads it."""

from collections.abc import Sequence
from typing import Any

from hydra.errors import HydraException
from pydantic import ValidationError

from skyrl_core.config.load import _explain, _key_of, _override
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError


def change_config(saved: dict[str, Any], arguments: Sequence[str]) -> Config:
    """With overrides, and without the checks that only training needs."""
    try:
        _override(saved, arguments)
        return Config.model_validate(saved)
    except HydraException as error:
        raise UserError(f"An override is not KEY=VALUE: {str(error).splitlines()[0]}") from None
    except ValidationError as error:
        raise UserError("\n".join({_key_of(each): _explain(each) for each in error.errors()}.values())) from None
