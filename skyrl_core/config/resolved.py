"""A config as a file that gives back exactly that config. Its secrets travel in the environment instead."""

import os
from typing import Any

import yaml

from skyrl_core.config.base import user_path
from skyrl_core.config.schema import Config
from skyrl_core.config.yaml_file import parse_yaml
from skyrl_core.errors import UserError
from skyrl_core.formats import refuse_unknown_version
from skyrl_core.redaction import holds_a_secret

FORMAT_VERSION = 1
_REFERENCE = "secret_from_environment"


def dump_resolved(config: Config) -> tuple[str, dict[str, str]]:
    """Returns the file's text, and the variables that its reader must have."""
    secrets: dict[str, str] = {}

    def hidden(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: hidden(item, str(name)) for name, item in value.items()}
        if isinstance(value, list):
            return [hidden(item, key) for item in value]
        if holds_a_secret(key, value):
            variable = f"SKYRL_CORE_SECRET_{len(secrets)}"
            secrets[variable] = value
            return {_REFERENCE: variable}
        return value

    values = hidden(config.model_dump(), "")
    content = {"format_version": FORMAT_VERSION, "config": values, "written_keys": sorted(config._written_keys)}
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True), secrets


def read_resolved(name: str) -> tuple[dict[str, Any], list[str]]:
    """Returns the values in a file that `dump_resolved` wrote, and the keys that the user had written."""

    def revealed(value: Any) -> Any:
        if isinstance(value, list):
            return [revealed(item) for item in value]
        if not isinstance(value, dict):
            return value
        if list(value) != [_REFERENCE]:
            return {key: revealed(item) for key, item in value.items()}
        if value[_REFERENCE] not in os.environ:
            raise UserError(f"{name} takes a secret from the variable {value[_REFERENCE]}, which is not set")
        return os.environ[value[_REFERENCE]]

    try:
        text = user_path(name).read_bytes()
    except OSError as error:
        raise UserError(f"resolved_config={name} cannot be read: {error.strerror}") from None
    # Whatever `launch` has written must be read, so only aliases and depth are limited.
    content = parse_yaml(text, name, lambda key: "yaml", max_values=len(text))
    if isinstance(content, dict):
        refuse_unknown_version(name, content.get("format_version"), FORMAT_VERSION)
    shape = {"format_version": int, "config": dict, "written_keys": list}
    if not isinstance(content, dict) or {key: type(value) for key, value in content.items()} != shape:
        raise UserError(f"{name} is not a config that `skyrl-core launch` wrote. For a recipe file, use rl_config.")
    trainer = content["config"].get("trainer")
    is_asked = "trainer.hf_hub_private" in content["written_keys"]
    if isinstance(trainer, dict) and not trainer.get("hf_hub_repo_id") and not is_asked:
        trainer.pop("hf_hub_private", None)  # release 0.1.0 stored its default, and nobody asked for a public model
    return revealed(content["config"]), content["written_keys"]
