"""The sizes that are read from a config.json, against the models that transformers builds from it."""

import json
import subprocess
import sys

import pytest
import torch

from skyrl_core.memory.engine import EngineSetup, cache_bytes, engine_memory
from skyrl_core.memory.shape import UnknownShapeError, shape_of
from skyrl_core.models.architecture import attention_shapes, build_model, read_config
from skyrl_core.models.families import FAMILIES as LISTED
from tests.support.families import FAMILIES, save_tiny_family
from tests.support.memory import MODELS, save_config

GIB = 2**30


def matrix_parameters(folder):
    """Leaves out what the shapes do: norms, biases, convolutions and the gate of a shared expert."""
    with torch.device("meta"):
        weights = build_model(read_config(folder)).named_parameters()
    small = ("bias", "conv1d.weight", "shared_expert_gate.weight")
    return sum(weight.numel() for name, weight in weights if weight.ndim > 1 and not name.endswith(small))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_config_that_transformers_has_saved(tmp_path, family):
    shape = shape_of(json.loads((save_tiny_family(tmp_path, family) / "config.json").read_text()))
    assert shape.parameters == matrix_parameters(tmp_path)
    if family != "gemma4":  # its later layers have no cache, which `attention_shapes` does not know
        engine = EngineSetup(shape, window=9)
        per_token = sum(each.cached_numbers for each in attention_shapes(read_config(tmp_path).get_text_config()))
        assert cache_bytes(engine, 9) - cache_bytes(engine, 8) == 2 * per_token


@pytest.mark.parametrize("model", MODELS)
def test_a_config_that_leaves_keys_to_their_defaults(tmp_path, model):
    save_config(tmp_path, model, num_hidden_layers=4)
    assert shape_of(json.loads((tmp_path / "config.json").read_text())).parameters == matrix_parameters(tmp_path)


def test_every_listed_family_is_compared():
    compared = {config["model_type"] for config in MODELS.values()} | set(FAMILIES)
    assert all(compared & {*family.text_types, *family.multimodal_types} for family in LISTED)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "granitemoe"}, "granitemoe is not a listed family"),
        ({"text_config": {"model_type": "mistral4"}}, "mistral4 is not a listed family"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"num_attention_heads": "32"}, "num_attention_heads is not a positive whole number"),
        ({"num_hidden_layers": 10**12}, "more than 10000 layers"),
        ({"layer_types": ["full_attention"]}, "malformed"),
        ({"text_config": 3}, "malformed"),
    ],
)
def test_a_config_that_cannot_be_read(changes, cause):
    with pytest.raises(UnknownShapeError, match=cause):
        shape_of(MODELS["Qwen3-8B"] | changes)


def test_an_engine_divides_its_cache_by_key_heads():
    def window(model, size, **options):
        return engine_memory(EngineSetup(shape_of(MODELS[model]), 32768, size, **options)).window / GIB

    assert [window("Qwen3-32B", size) for size in (1, 2, 8, 16)] == [8, 4, 1, 1]
    assert window("Qwen3-32B", 16, decode_context_size=2) == 0.5
    assert window("DeepSeek-V3", 8) == window("DeepSeek-V3", 1) == 61 * 576 * 2 * 32768 / GIB
    assert window("Gemma-3-4B", 1, batched_tokens=1024) == (5 * 32768 + 29 * 2048) * 4096 / GIB


def test_the_formulas_need_only_the_standard_library():
    code = "import skyrl_core.memory.rank, skyrl_core.memory.engine"
    subprocess.run([sys.executable, "-S", "-c", code], check=True)
