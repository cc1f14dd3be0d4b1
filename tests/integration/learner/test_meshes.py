"""Every pair of the parallelisms on four ranks, against plain transformers in float64."""

import math
from functools import cache

import pytest
import torch
from peft import PeftModel

from tests.support.family_gradients import (
    SAMPLES,
    SCORE,
    gradients_of,
    ids_of,
    plain_gradient,
    plain_logprobs,
    plain_model,
)
from tests.support.meshes import DESCENT, KL, OTHER_LAYOUTS, PAIRS, RANKS, run_cases, save_with_idle_experts
from tests.support.ranks import start_ranks
from tests.support.reference import relative_error
from tests.support.routing import replayed_gradient, routed_samples

# Between them, these have every kind of block that the Qwen models lack.
OTHER_FAMILIES = ["gemma4", "gemma4_moe", "deepseek_v3", "ministral3", "gpt_oss"]


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("meshes")


@pytest.fixture(scope="module")
def models(output, tiny_qwen):
    return {
        "dense": tiny_qwen,
        "moe": save_with_idle_experts(output / "moe", "qwen3_moe"),
        "hybrid": save_with_idle_experts(output / "hybrid", "qwen3_next"),
        "reference": save_with_idle_experts(output / "reference", "qwen3_moe", seed=1),
    }


@pytest.fixture(scope="module")
def results(output, models, tiny_family):
    start_ranks(run_cases, RANKS, output, models, {name: tiny_family(name) for name in OTHER_FAMILIES})
    return torch.load(output / "results")


@cache
def reference_of(folder):
    return plain_gradient(plain_model(folder))


def check_gradient_and_step(found, folder):
    expected = reference_of(folder)
    norm = math.hypot(*(gradient.norm() for gradient in expected.values()))
    assert relative_error(found["gradient"], expected) < 1e-4
    assert found["norm"] == pytest.approx(norm, rel=1e-4)
    assert norm > DESCENT.max_grad_norm
    assert found["step_error"] < 1e-4


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
@pytest.mark.parametrize("kind", ["dense", "moe", "hybrid"])
def test_a_pair_of_parallelisms_gives_the_reference_gradient_and_norm(results, models, kind, pair):
    check_gradient_and_step(results[kind, pair], models[kind])


@pytest.mark.parametrize("kind", ["moe", "hybrid"])
def test_some_experts_get_no_token(models, kind):
    gradient = reference_of(models[kind])
    used = [gradient[f"model.layers.{layer}.mlp.experts.down_proj"].flatten(1).any(1).tolist() for layer in (0, 1)]
    assert used == [[True] * 4 + [False] * 4, [True] * 7 + [False]]


def test_the_weights_are_really_split(results):
    local = results["hybrid", ("tensor", "experts")]["local"]
    assert local["model.layers.1.self_attn.o_proj.weight"] == (64 // 2, 128 // 2)
    assert local["model.layers.1.mlp.shared_expert.down_proj.weight"] == (64 // 2, 32 // 2)
    assert results["one by one"]["local"]["model.layers.0.mlp.experts.down_proj"] == (2, 64, 32)
    assert results["gemma4_moe"]["local"]["model.language_model.layers.0.experts.down_proj"] == (1, 64, 32)


@pytest.mark.parametrize("name", OTHER_FAMILIES)
def test_other_families_train_with_split_matrices_and_experts(results, tiny_family, name):
    check_gradient_and_step(results[name], tiny_family(name))


def test_experts_that_run_one_by_one_give_the_same(results, models):
    check_gradient_and_step(results["one by one"], models["moe"])


def test_replicas_add_up_their_gradients_only_after_the_last_pass(results):
    in_one_pass, in_three = results["replicas"]["all-reduces"]
    assert in_three == in_one_pass > 0


def test_an_abandoned_step_leaves_nothing_in_the_replicas_next_gradient(results, models):
    check_gradient_and_step(results["replicas"], models["moe"])


def test_a_path_that_fails_on_one_rank_is_dropped_on_all(results, models):
    summaries, notices = zip(*results["fast paths"]["paths"], strict=True)
    assert summaries == ("selective checkpointing",) * RANKS
    assert "see the log of rank 2" in notices[0] and "TypeError" in notices[2]
    check_gradient_and_step(results["fast paths"], models["hybrid"])


def test_the_reference_and_the_critic_are_split_too(results, models):
    model = plain_model(models["hybrid"])
    with torch.no_grad():
        reference = plain_logprobs(plain_model(models["reference"]))
    loss = 0
    for sample, own, other in zip(SAMPLES, plain_logprobs(model), reference, strict=True):
        k3 = ((other - own).exp() - (other - own) - 1).clamp(max=10)
        loss += KL * 0.01 * k3.sum() - sample.token_weight * own.sum()
    expected = gradients_of(model, loss)

    model.score = torch.nn.Linear(64, 1, bias=False)
    model.score.weight.data = SCORE.double()
    hidden = [model.model(ids_of(sample), use_cache=False).last_hidden_state[0, 3:-1] for sample in SAMPLES]
    of_critic = gradients_of(model, ((model.score(torch.cat(hidden)) - 1) ** 2 / 2).mean())
    expected |= {f"critic.{name}": gradient for name, gradient in of_critic.items()}
    assert relative_error(results["reference and critic"], expected) < 1e-4


def test_an_episode_that_is_spread_on_some_ranks_keeps_its_mean_ratio(results, models):
    model = plain_model(models["hybrid"])
    logprobs = torch.cat(plain_logprobs(model))
    expected = gradients_of(model, -0.01 * logprobs.mean().exp().detach() * logprobs.sum())
    assert relative_error(results["spread"], expected) < 1e-4


def test_recorded_experts_are_replayed_where_rows_and_experts_are_split(results, models):
    model = plain_model(models["hybrid"])
    expected, _ = replayed_gradient(model, routed_samples(model))
    assert max(relative_error(gradient, expected) for gradient in results["replayed"]) < 1e-4


def test_an_adapter_on_split_matrices_trains_and_exports_as_peft_would_have_it(results, output, models):
    adapted = PeftModel.from_pretrained(plain_model(models["hybrid"]), output / "adapter", is_trainable=True)
    adapted = adapted.double().eval().get_base_model()
    assert relative_error(results["adapter"], plain_gradient(adapted)) < 1e-4
    with torch.no_grad():
        merged = plain_logprobs(plain_model(output / "merged"))
        torch.testing.assert_close(merged, plain_logprobs(adapted), rtol=0, atol=1e-4)


@pytest.mark.parametrize("layout", OTHER_LAYOUTS)
def test_a_checkpoint_loads_under_another_layout(results, layout):
    states = results["states"]
    assert states["saved"]["model.layers.0.mlp.experts.down_proj.exp_avg"].any()
    assert states["saved"]["model.layers.1.self_attn.q_proj.weight.momentum_buffer"].any()
    torch.testing.assert_close(states[layout], states["saved"], rtol=0, atol=0)


def test_an_export_of_split_weights_has_them_whole(results, output):
    for name, weight in plain_model(output / "export").named_parameters():
        assert torch.equal(weight.float(), results["states"]["saved"][name]), name


def test_the_ranks_shares_of_a_background_export_are_the_very_files_of_a_plain_one(results, output):
    plain = {path.name: path.read_bytes() for path in (output / "export").iterdir()}
    behind = {path.name: path.read_bytes() for path in (output / "behind").iterdir()}
    assert sum(name.endswith(".safetensors") for name in plain) > 4  # so every rank has written some
    assert behind == plain


def test_the_groups_of_replicas_and_of_shards_have_the_runs_deadline(results):
    assert results["timeouts"] == [4321, 4321]
