"""Every family in real vLLM beside the real learner: loaded, synced after an update, and exported."""

import json

import pytest

from skyrl_core.runtime.weight_sync import PROBE_THRESHOLDS
from tests.support.families import FAMILIES, WITH_EXPERTS
from tests.support.family_jobs import MAX_GAP, run_module

# vLLM runs Llama with the model code of transformers, and loads it in another way.
MODELS = [*FAMILIES, "llama", "repeated_head"]
# A delta net with experts, a router's bias in fp32, and sinks.
ROUNDED = ["qwen3_next:bfloat16", "glm4_moe:bfloat16", "gpt_oss:float16"]
# Those whose linear layers vLLM stacks or names in a way of their own.
ADAPTED = ["qwen3_next", "qwen3_5_moe", "gemma3", "gemma4", "gemma4_moe", "deepseek_v3", "ministral3", "gpt_oss"]
DENSE = {"llama", "repeated_head", "qwen3_5", "gemma3", "gemma4", "mistral3", "ministral3"}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    run_module("tests.e2e.shared_engine", "families", folder, *MODELS, *ROUNDED, *(f"{name}:lora" for name in ADAPTED))

    def facts_of(name):
        facts = json.loads((folder / f"{name}.json").read_text())
        assert "error" not in facts, facts["error"]
        return facts

    return facts_of


@pytest.mark.parametrize("family", MODELS)
def test_the_engine_has_the_learners_logprobs_as_loaded_and_after_a_sync(measured, family):
    facts = measured(family)
    assert facts["cached_tokens"] > 0
    assert facts["loaded"]["max"] < MAX_GAP < facts["stale"]["mean"]
    assert facts["synced"]["max"] < MAX_GAP


@pytest.mark.parametrize("family", MODELS)
def test_transformers_and_vllm_load_the_export_with_the_learners_logprobs(measured, family):
    facts = measured(family)
    assert max(facts["transformers"]["max"], facts["vllm"]["max"]) < MAX_GAP


@pytest.mark.parametrize("name", [*MODELS, *ROUNDED])
def test_the_bitwise_check_covers_every_tensor_and_tells_stale_ones(measured, name):
    facts = measured(name)
    assert facts["compared"] == facts["tensors"]
    assert facts["synced_tensors"] == []
    assert len(facts["stale_tensors"]) > len(facts["tensors"]) / 2
    experts = {tensor for tensor in facts["tensors"] if tensor.endswith(("w13_weight", "w2_weight"))}
    assert bool(experts) != (name in DENSE)
    assert experts <= set(facts["stale_tensors"])
    biases = [tensor for tensor in facts["tensors"] if tensor.endswith(("w13_bias", "w2_bias"))]
    assert len(facts["expert_targets"]) == len(experts) + len(biases)
    assert all(count > 1 for count in facts["expert_targets"]), "experts that changed places would pass"


@pytest.mark.parametrize("name", ROUNDED)
def test_an_engine_in_half_precision_follows_the_learner(measured, name):
    facts = measured(name)
    assert facts["synced"]["mean"] < min(PROBE_THRESHOLDS[name.partition(":")[2]], facts["stale"]["mean"] / 2)


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_the_engine_records_the_experts_that_the_learner_would_choose(measured, family):
    """Some of these prompts come from the prefix cache, and one takes several passes."""
    facts = measured(family)
    assert facts["not_replayed"]["max"] < MAX_GAP
    assert (facts["metrics"]["moe/replayed_share"], facts["metrics"]["moe/routing_mismatch"]) == (1, 0)


@pytest.mark.parametrize("family", ADAPTED)
def test_the_engine_applies_an_adapter_as_the_learner_does(measured, family):
    facts = measured(f"{family}:lora")
    assert facts["holds_adapter"]
    assert facts["synced"]["max"] < MAX_GAP < facts["stale"]["mean"]


@pytest.mark.parametrize("family", MODELS)
def test_the_rehearsal_finds_nothing_wrong(measured, family):
    assert measured(family)["findings"] == []
