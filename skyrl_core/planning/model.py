"""The model that a plan is for: its sizes, its memory on the planned GPUs, and what training it costs."""

from dataclasses import dataclass, replace

from skyrl_core.config.base import user_path
from skyrl_core.config.generic import generic_settings
from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from skyrl_core.memory.engine import cache_bytes
from skyrl_core.memory.shape import Attention, UnknownShapeError, shape_of, shape_of_size
from skyrl_core.models.source import find_model, local_folder
from skyrl_core.placement.forecast import GIB, Forecast, Hardware, forecast, kv_cache_bytes
from skyrl_core.placement.layout import is_meant_for_one_gpu
from skyrl_core.placement.roles import training_roles
from skyrl_core.placement.setups import engine_setup, window_of
from skyrl_core.placement.shapes import RunShapes, loaded_shapes, named_shapes

_QWEN3_8B = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 151936,
}


@dataclass(frozen=True, eq=False)
class PlannedModel:
    """The models of a config, on GPUs of `plan.gpu_memory_gb`."""

    config: Config
    name: str
    shapes: RunShapes
    kv_bytes_per_token: float
    """What a token of a full window takes of an engine's cache, over all of its GPUs."""

    @property
    def gpu_memory_gb(self) -> float:
        """The size that the planner is given, or else the one that checks are."""
        config = self.config
        if config.check.gpu_memory_gb and "plan.gpu_memory_gb" not in config._written_keys:
            return config.check.gpu_memory_gb
        return config.plan.gpu_memory_gb

    @property
    def kv_cache_tokens(self) -> float:
        """The tokens that one engine's KV cache holds."""
        on_each_gpu = kv_cache_bytes(self.config, self.shapes, self.gpu_memory_gb * GIB)
        return on_each_gpu * self.config.generator.engine_size / self.kv_bytes_per_token

    def forecast(self, ranks: int) -> Forecast:
        """Predicts the memory of the run if its learner had this many ranks, on as many more or fewer nodes."""
        roles = training_roles(self.config)
        assert roles.learner
        shares_gpus = roles.colocated or is_meant_for_one_gpu(self.config, roles)
        roles = replace(roles, learner=replace(roles.learner, nodes=ranks // roles.ranks_per_node))
        return forecast(self.config, roles, self.shapes, Hardware(self.gpu_memory_gb * GIB, shares_gpus=shares_gpus))

    def operations_per_token(self, tokens: int) -> float:
        """Counts the forward and backward pass of an episode of this length, without what is computed again."""
        shape = self.shapes.policy
        if not shape.layers:
            return 6 * shape.parameters
        total = float(shape.head_parameters)
        for layer in shape.layers:
            total += layer.parameters
            if layer.experts:
                total -= layer.expert_parameters * (1 - layer.experts.top_k / layer.experts.count)
            if isinstance(mixer := layer.mixer, Attention):
                seen = min(tokens / 2, mixer.window or tokens)
                total += 2 * mixer.heads * mixer.head_size * seen
        return 6 * total


def context_window(config: Config) -> int:
    """Returns the most tokens that an episode can have, as far as the config tells without the model."""
    return config.generator.engine_init_kwargs.max_model_len or generic_settings(config).max_input_tokens


def planned_model(config: Config) -> PlannedModel:
    """Reads the named model, unless `plan.parameters` stands for it. Where there is neither, it takes Qwen3-8B."""
    plan = config.plan
    name = config.trainer.policy.model.path
    kv_bytes_per_token = plan.kv_bytes_per_token
    if "plan.parameters" in config._written_keys:
        name = "the stated one"
        shapes = RunShapes(shape_of_size(int(plan.parameters)), context_window(config))
    elif name:
        shapes, kv_bytes_per_token = _named_model(config, name)
    else:
        name = "Qwen3-8B, since none is named"
        shapes = RunShapes(shape_of(_QWEN3_8B), context_window(config))
    if "plan.kv_bytes_per_token" in config._written_keys:
        kv_bytes_per_token = plan.kv_bytes_per_token
    elif shapes.policy.layers:
        window = window_of(config, shapes)
        engine = engine_setup(config, shapes)
        kv_bytes_per_token = cache_bytes(engine, window) * engine.size / window
    return PlannedModel(config, name, shapes, kv_bytes_per_token)


def _named_model(config: Config, name: str) -> tuple[RunShapes, float]:
    """Returns the shapes, and the size of a cached token where the layers do not tell it. It fetches no weights."""
    roles = training_roles(config)
    try:
        return named_shapes(config, roles), 0
    except UnknownShapeError:
        pass
    if user_path(name).is_dir():
        model = find_model(config)
        number_bytes = 4 if config.generator.model_dtype == "float32" else 2
        return loaded_shapes(model), model.cached_numbers_per_token * number_bytes
    try:
        local_folder(name, "trainer.policy.model.path", with_weights=False)
        return named_shapes(config, roles), 0
    except (UserError, UnknownShapeError) as error:
        raise UserError(
            f"The planner needs the model's sizes: {error}. State them as plan.parameters and plan.kv_bytes_per_token."
        ) from None
