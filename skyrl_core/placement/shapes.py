"""The shapes of a run's models, from their config.json files."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from skyrl_core.config.base import user_path
from skyrl_core.config.distillation import teachers_of
from skyrl_core.config.schema import Config
from skyrl_core.config.validation import rope_scaling
from skyrl_core.memory.shape import ModelShape, UnknownShapeError, shape_of, shape_of_size
from skyrl_core.models.source import ModelSource, first_line
from skyrl_core.placement.roles import Roles
from skyrl_core.process import stop_phoning_home

_MAX_CONFIG_BYTES = 2**24
_HUB_SEC = 10


@dataclass(frozen=True)
class RunShapes:
    """The models of a job. The reference and the critic are None where they start from the policy."""

    policy: ModelShape
    window: int
    """The context window, unless the config names one."""
    adapter_parameters: int = 0
    reference: ModelShape | None = None
    critic: ModelShape | None = None
    teachers: Mapping[str, ModelShape] = field(default_factory=dict)
    """Those on the ranks and those on engines, by name."""
    reward: ModelShape | None = None

    @property
    def knows_layers(self) -> bool:
        """Whether the activations of every model on the learner's ranks can be predicted."""
        return all(each.layers for each in (self.policy, self.reference, self.critic, *self.teachers.values()) if each)


def find_shape(name: str, variables: Mapping[str, str] = os.environ, *, asks_hub: bool = False) -> ModelShape:
    """Reads the config.json of a folder, or of a model in the Hub's cache. It may raise `UnknownShapeError`."""
    folder = user_path(name)
    try:
        with ((folder if folder.is_dir() else _cached_folder(name, variables)) / "config.json").open("rb") as file:
            content = file.read(_MAX_CONFIG_BYTES)
    except OSError:
        if not asks_hub or folder.is_dir() or name.startswith(("/", ".", "~")):
            raise UnknownShapeError(f"the config.json of {name} is not on this machine") from None
        content = _config_on_hub(name)
    try:
        return shape_of(json.loads(content))
    except UnknownShapeError as error:
        raise UnknownShapeError(f"the layers of {name} are not known, as {error}") from None
    except (ValueError, RecursionError):
        raise UnknownShapeError(f"the config.json of {name} is not JSON") from None


def _config_on_hub(name: str) -> bytes:
    """Asks once, and caches nothing: an offline job would take a cached config.json for the whole model."""
    stop_phoning_home()
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    try:
        url = hf_hub_url(name, "config.json")
        response = get_session().get(url, headers=build_hf_headers(), timeout=_HUB_SEC, follow_redirects=True)
        hf_raise_for_status(response)
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        raise UnknownShapeError(
            f"the config.json of {name} is not on this machine, and the Hub did not give it ({first_line(error)})"
        ) from None
    return response.content[:_MAX_CONFIG_BYTES]


def _cached_folder(name: str, variables: Mapping[str, str]) -> Path:
    """Follows the Hub's layout. Its client would read the variables only once, before a profile has set them."""
    home = variables.get("HF_HOME") or f"{variables.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    cache = Path(os.path.expandvars(variables.get("HF_HUB_CACHE") or f"{home}/hub")).expanduser()
    repository = cache / f"models--{name.replace('/', '--')}"
    return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()


def named_shapes(config: Config, roles: Roles, find: Callable[[str], ModelShape] = find_shape) -> RunShapes:
    """Reads the models that the config names. It may raise `UnknownShapeError`."""
    trainer = config.trainer
    if not trainer.policy.model.path:
        raise UnknownShapeError("trainer.policy.model.path is not set")
    policy = find(trainer.policy.model.path)

    def other(name: str | None, is_used: object) -> ModelShape | None:
        return find(name) if name and is_used else None

    learner = roles.learner
    teachers = teachers_of(config) if learner and roles.rollout_workers else {}
    lora = trainer.policy.model.lora
    targets = [lora.target_modules] if isinstance(lora.target_modules, str) else lora.target_modules
    adapter = policy.adapter_parameters(lora.rank, None if "all-linear" in targets else tuple(targets))
    return RunShapes(
        policy=policy,
        window=_window(config, policy),
        adapter_parameters=adapter or lora.rank,  # an adapter on layers that are not known here is still one
        reference=other(trainer.ref.model.path, learner and learner.uses_reference),
        critic=other(trainer.critic.model.path, learner and learner.has_critic),
        teachers={
            name: find(str(teacher.model_path)) for name, teacher in teachers.items() if teacher.place != "server"
        },
        reward=_if_known(config.rewards.model.path if roles.reward_model else None, find),
    )


def _window(config: Config, policy: ModelShape) -> int:
    if window := config.generator.engine_init_kwargs.max_model_len:
        return window
    if not policy.positions:
        raise UnknownShapeError("generator.engine_init_kwargs.max_model_len is not set")
    scaling = rope_scaling(config)
    if not scaling.factor:
        return policy.positions
    return int((scaling.original_max_position_embeddings or policy.trained_positions) * scaling.factor)


def loaded_shapes(model: ModelSource, *, with_layers: bool = True) -> RunShapes:
    """Returns the shapes of models that a job has found. Of an unlisted family, only the size is known."""

    def shape(source: ModelSource) -> ModelShape:
        return _if_known(source.folder if with_layers else None) or shape_of_size(source.parameters)

    on_engines = {name: found for name, folder in model.engine_teachers.items() if (found := _if_known(folder))}
    return RunShapes(
        policy=shape(model),
        window=model.context_window,
        adapter_parameters=model.adapter_parameters,
        reference=shape(model.reference) if model.reference else None,
        critic=shape(model.critic) if model.critic else None,
        teachers={name: shape(teacher) for name, teacher in model.teachers.items()} | on_engines,
        reward=_if_known(model.reward_folder),
    )


def _if_known(name: str | None, find: Callable[[str], ModelShape] = find_shape) -> ModelShape | None:
    try:
        return find(name) if name else None
    except UnknownShapeError:
        return None
