"""Finds the model, downloads it once, and checks that we can train it."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from skyrl_core.config.base import user_path
from skyrl_core.config.schema import Config
from skyrl_core.config.trainer import RopeScaling
from skyrl_core.config.validation import rope_scaling
from skyrl_core.errors import UserError
from skyrl_core.models.architecture import AttentionShape, attention_shapes
from skyrl_core.models.chat_template import ChatOptions, ChatTemplate
from skyrl_core.models.engine_fit import check_engine_parallelism
from skyrl_core.models.families import NO_FAST_PATHS, FastPaths, family_of, model_type_of
from skyrl_core.models.layers import find_lora_targets
from skyrl_core.models.run_template import chat_options, turn_end_ids
from skyrl_core.models.tokenizer_files import load_tokenizer
from skyrl_core.process import import_for_good
from skyrl_core.revisions import snapshot

_POLICY_KEY = "trainer.policy.model.path"
_MODEL_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_SAFETENSORS = "model*.safetensors"
_PICKLED_WEIGHTS = "pytorch_model*.bin"
# Mistral and gpt-oss publish all their weights a second time, for their own libraries.
_SECOND_COPIES = ["consolidated*", "original/*"]


@dataclass(frozen=True)
class ModelSource:
    """A model's folder on this machine, and what a run needs to know of it before any weights are loaded."""

    folder: str
    parameters: int
    context_window: int
    cached_numbers_per_token: int
    """The size of one token's keys and values in the KV cache, over all layers."""
    stop_token_ids: list[int]
    chat_template: str
    """The template's source. Only a policy that is asked in chats has one."""
    config_overrides: dict[str, Any] = field(default_factory=dict)
    """Changes to the language model's part of config.json, for the learner, the engines and exports alike."""
    model_type: str = ""
    """Its name for its architecture, as `model_type_of` gives it."""
    is_multimodal: bool = False
    """Its config.json holds the language model's as `text_config`."""
    is_quantized: bool = False
    """Its files hold weights that are widened as they are read."""
    compared_fast_paths: FastPaths = NO_FAST_PATHS
    """The fast paths of a model of an unlisted family. It has none until they have been compared with the plain one."""
    reference: "ModelSource | None" = None
    """The reference model, where it is another model than the policy."""
    critic: "ModelSource | None" = None
    """The critic, where it is another model than the policy."""
    teachers: "dict[str, ModelSource]" = field(default_factory=dict)
    """The teachers that the learner's ranks hold, by name. The next has the folders of those on engines."""
    engine_teachers: dict[str, str] = field(default_factory=dict)
    reward_folder: str | None = None
    lora_targets: tuple[str, ...] = ()
    adapter_parameters: int = 0
    chat_options: ChatOptions = field(default_factory=ChatOptions)

    @property
    def fast_paths(self) -> FastPaths:
        """The fast paths that suit this model, whatever the reference and the critic allow."""
        family = family_of(self.model_type)
        return family.fast_paths if family else self.compared_fast_paths

    @property
    def folders(self) -> list[str]:
        """The folders of all the run's models, beginning with the policy's."""
        others = [source.folder for source in (self.reference, self.critic, *self.teachers.values()) if source]
        return [self.folder, *others, *self.engine_teachers.values(), *filter(None, [self.reward_folder])]

    @property
    def trained_parameters(self) -> int:
        """The number of the policy's parameters that are trained: only the adapter's, if it has one."""
        return self.adapter_parameters or self.parameters

    def fingerprint(self) -> str:
        """Returns a digest of the weights and the overrides, which is the same for a copy in another place."""
        folder = Path(self.folder)
        files = _SAFETENSORS if any(folder.glob(_SAFETENSORS)) else _PICKLED_WEIGHTS
        return sample_weights(folder, repr(self.config_overrides).encode(), files)

    def tokenizer(self) -> Any:
        """Loads the tokeniser, with the template that training uses."""
        tokenizer = load_tokenizer(self.folder)
        tokenizer.chat_template = self.chat_template
        return tokenizer

    def template(self) -> ChatTemplate:
        """Loads the tokeniser, and returns it with the template and the run's options for chats."""
        return ChatTemplate(self.tokenizer(), self.stop_token_ids, self.chat_options)


def sample_weights(folder: Path, settings: bytes, files: str = _SAFETENSORS) -> str:
    """Returns a digest of the settings and of samples of the weights, since reading them all would take minutes."""
    digest = hashlib.sha256(settings)
    for path in sorted(folder.glob(files)):
        with path.open("rb") as file:
            for offset in range(0, path.stat().st_size, max(path.stat().st_size // 64, 1)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def _fast_paths_of_each(model: ModelSource) -> list[FastPaths]:
    return [source.fast_paths for source in (model, model.reference, model.critic, *model.teachers.values()) if source]


def has_plain_head(config: Config, model: ModelSource) -> bool:
    """Returns whether the learner computes logits in chunks, which needs every model's head to be one linear layer."""
    return config.trainer.chunked_logits and all(each.chunked_head for each in _fast_paths_of_each(model))


def packs(config: Config, model: ModelSource) -> bool:
    """Returns whether the learner packs several episodes into one row, which needs every model to allow it."""
    return config.trainer.packs_samples and all(each.packing for each in _fast_paths_of_each(model))


def shares_prefixes(config: Config, model: ModelSource) -> bool:
    """Returns whether a packed row has a prefix of several sequences only once, which needs every model to allow it."""
    return config.trainer.share_prefixes and all(each.shared_prefixes for each in _fast_paths_of_each(model))


def find_model(config: Config) -> ModelSource:
    """Finds the policy and the other models that the run uses, or raises `UserError` if one cannot serve."""
    trainer = config.trainer
    model = find_policy(config, engine_size=config.generator.engine_size)

    def find_other(role: str, path: str | None, needed: bool) -> ModelSource | None:
        if not needed or path is None or path == trainer.policy.model.path:
            return None
        found = inspect_model(config, path, f"trainer.{role}.model.path")
        if found.tokenizer().get_vocab() != model.tokenizer().get_vocab():
            raise UserError(f"trainer.{role}.model.path: {path} has another vocabulary than the policy")
        return found

    reference = find_other("ref", trainer.ref.model.path, config.uses_reference)
    critic = find_other("critic", trainer.critic.model.path, config.uses_critic)
    model = replace(model, reference=reference, critic=critic)
    if config.rewards.model.path:
        model = replace(model, reward_folder=str(local_folder(config.rewards.model.path, "rewards.model.path")))
    return model


def find_policy(config: Config, *, engine_size: int, needs_template: bool = True) -> ModelSource:
    """Finds the policy alone, whatever other models the config names, or raises `UserError` if it cannot serve.

    `engine_size` is the number of an engine's tensor-parallel processes. A job that gets token ids needs no template.
    """
    policy = config.trainer.policy.model
    if not policy.path:
        raise UserError(f"{_POLICY_KEY} is not set")
    model = inspect_model(config, policy.path, _POLICY_KEY, engine_size=engine_size, needs_template=needs_template)
    if config.uses_lora:
        targets, parameters = find_lora_targets(model.folder, policy.lora)
        model = replace(model, lora_targets=targets, adapter_parameters=parameters)
    return model


def inspect_model(
    config: Config, name: str, key: str, *, engine_size: int = 1, needs_template: bool = False
) -> ModelSource:
    """Reads and checks the model that the config's `key` names."""
    options = config.generator.engine_init_kwargs
    folder = local_folder(name, key)
    if (folder / "adapter_config.json").exists():
        raise UserError(f"{key}: {name} is a LoRA adapter. Export with trainer.policy.model.lora.export=merged.")
    import_for_good("transformers.modeling_utils")  # reading a config imports nearly all of it, with torch
    from safetensors import SafetensorError
    from transformers import AutoConfig, GenerationConfig

    from skyrl_core.models.stored_weights import quantization_of

    try:
        whole = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        architecture = whole.get_text_config()
        tokenizer = load_tokenizer(folder)
        has_defaults = (folder / "generation_config.json").exists()
        generation = GenerationConfig.from_pretrained(folder) if has_defaults else architecture
        parameters = _count_parameters(folder)
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise UserError(f"The model {name} cannot be loaded: {first_line(error)}") from None
    _check_architecture(name, architecture)
    _check_tokenizer_fits(name, tokenizer, whole)

    stop_token_ids = _stop_token_ids(name, tokenizer, generation)
    overrides = _rope_overrides(name, architecture, rope_scaling(config))
    window = _context_window(name, architecture, overrides, options.max_model_len)
    template = ""
    if needs_template:
        template = _chat_template(name, tokenizer, options.custom_chat_template_chat_completion_path)
        stop_token_ids = turn_end_ids(config, tokenizer, template, stop_token_ids)
    shapes = attention_shapes(architecture)
    for shape in shapes:
        _check_tensor_parallel(name, shape, engine_size)
    if engine_size > 1:
        check_engine_parallelism(config, name, architecture)
    if (recurrent_heads := getattr(architecture, "linear_num_key_heads", 0)) % engine_size:
        raise UserError(
            f"generator.inference_engine_tensor_parallel_size={engine_size} cannot split the {recurrent_heads} gated "
            f"delta net key heads of {name}"
        )
    return ModelSource(
        folder=str(folder),
        parameters=parameters,
        context_window=window,
        cached_numbers_per_token=sum(shape.cached_numbers for shape in shapes),
        stop_token_ids=stop_token_ids,
        chat_template=template,
        chat_options=chat_options(config, template),
        config_overrides=overrides,
        model_type=model_type_of(whole),
        is_multimodal=architecture is not whole,
        is_quantized=bool(quantization_of(folder)),
    )


def _check_tokenizer_fits(name: str, tokenizer: Any, config: Any) -> None:
    rows = config.get_text_config().vocab_size
    family = family_of(model_type_of(config))
    spare = family.spare_tokens if family else ()
    beyond = sorted((id_, token) for token, id_ in tokenizer.get_vocab().items() if id_ >= rows and token not in spare)
    if beyond:
        raise UserError(
            f"The tokeniser of {name} is larger than its embedding of {rows} rows: {len(beyond)} token(s), from "
            f"{beyond[0][1]!r} on, have none. Use the model's own tokeniser, or save the model again after "
            "resize_token_embeddings."
        )


def _stop_token_ids(name: str, tokenizer: Any, generation: Any) -> list[int]:
    listed = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    stop_token_ids = sorted({tokenizer.eos_token_id, *listed} - {None})
    if not stop_token_ids:
        raise UserError(f"The model {name} names no end-of-sequence token")
    return stop_token_ids


def _context_window(name: str, architecture: Any, overrides: dict[str, Any], max_model_len: int | None) -> int:
    positions = overrides.get("max_position_embeddings") or getattr(architecture, "max_position_embeddings", None)
    window = max_model_len or positions
    if window is None or (positions and window > positions):
        raise UserError(
            f"Set generator.engine_init_kwargs.max_model_len within the {positions} positions of {name}, "
            "or stretch them with trainer.rope_scaling"
        )
    return window


def _check_tensor_parallel(name: str, shape: AttentionShape, size: int) -> None:
    heads = shape.heads
    key_heads = shape.key_heads
    # With more ranks than key heads, several ranks hold a copy of each.
    if heads % size or max(key_heads, size) % min(key_heads, size):
        raise UserError(
            f"generator.inference_engine_tensor_parallel_size={size} cannot split the {heads} attention heads and "
            f"{key_heads} key heads of {name}"
        )


def _rope_overrides(name: str, architecture: Any, scaling: RopeScaling) -> dict[str, Any]:
    """Returns the changes to config.json that apply `trainer.rope_scaling`."""
    if not scaling.factor:
        return {}
    rope = getattr(architecture, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("default", scaling.rope_type):
        raise UserError(f"trainer.rope_scaling cannot be added to the position encoding of {name}: {rope or 'no RoPE'}")
    # A model that was exported with scaling is not stretched a second time.
    trained_on = rope.get("original_max_position_embeddings")
    trained_on = trained_on or int(architecture.max_position_embeddings / rope.get("factor", 1))
    original = scaling.original_max_position_embeddings or trained_on
    # Merged, because replacing the parameters would lose rope_theta.
    rope = rope | {"rope_type": scaling.rope_type, "factor": scaling.factor}
    if scaling.rope_type == "yarn":
        rope["original_max_position_embeddings"] = original
    return {"rope_parameters": rope, "max_position_embeddings": int(original * scaling.factor)}


def first_line(error: Exception) -> str:
    """Returns as much of a library's error as suits a message."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def local_folder(name: str, key: str, *, with_weights: bool = True) -> Path:
    """Returns the folder of the model that the config's `key` names, and downloads one from the Hub."""
    path = user_path(name)
    if path.is_dir():
        return path.resolve()
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UserError(f"{key}: the folder {name} does not exist")
    try:
        if not with_weights:
            return snapshot(name, "model", [pattern for pattern in _MODEL_FILES if pattern != "*.safetensors"])
        folder = snapshot(name, "model", _MODEL_FILES, _SECOND_COPIES)
        if any(folder.glob(_SAFETENSORS)):  # many repositories have their weights in both formats
            return folder
        return snapshot(name, "model", [*_MODEL_FILES, _PICKLED_WEIGHTS], _SECOND_COPIES)
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        raise UserError(
            f"{key}: {name} is not a folder, and the Hugging Face Hub did not give a model of that "
            f"name ({first_line(error)})"
        ) from None


def _count_parameters(folder: Path) -> int:
    """Raises `ValueError` if the weights cannot be read."""
    from skyrl_core.models.stored_weights import WIDENED_FORMATS, StoredWeights, quantization_of

    quantization = quantization_of(folder)
    if quantization and quantization.get("quant_method") not in WIDENED_FORMATS:
        raise ValueError(
            f"its quantization_config is {quantization.get('quant_method')}, and only {' and '.join(WIDENED_FORMATS)} "
            "weights are widened for training. Use the checkpoint that it was made from"
        )
    stored = StoredWeights(folder)
    if unscaled := stored.unscaled():
        raise ValueError(f"{unscaled[0]} is in FP8, but there is no {unscaled[0]}_scale_inv to widen it with")
    return sum(stored.shape(name).numel() for name in stored)


def _check_architecture(name: str, architecture: Any) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if type(architecture) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UserError(f"The model {name} is a {architecture.model_type}, not a causal language model")
    unsupported = ["attn_logit_softcapping"] if getattr(architecture, "attn_logit_softcapping", None) else []
    if not getattr(architecture, "num_attention_heads", None):
        unsupported.append("no attention layers")
    if unsupported:
        raise UserError(f"The learner cannot train {name}, which has {', '.join(unsupported)}")


def _chat_template(name: str, tokenizer: Any, path: str | None) -> str:
    if path is None and not tokenizer.chat_template:
        raise UserError(
            f"The model {name} has no chat template; set "
            "generator.engine_init_kwargs.custom_chat_template_chat_completion_path"
        )
    try:
        template = _template_file(path).read_text("utf-8-sig") if path else tokenizer.get_chat_template()
        tokenizer.apply_chat_template(
            [{"role": "user", "content": "Hello"}], chat_template=template, add_generation_prompt=True, tokenize=False
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise UserError(f"The chat template of {path or name} cannot be used: {first_line(error)}") from None
    return template


def _template_file(name: str) -> Path:
    """Returns the user's own file, or else ours, which lie beside this package in a checkout and in a wheel."""
    shipped = Path(__file__).parents[2] / "chat_templates" / name.removeprefix("./").removeprefix("chat_templates/")
    return shipped if shipped.is_file() and not user_path(name).exists() else user_path(name)
