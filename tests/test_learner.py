"""The learner against plain transformers in float64, a sequence at a time."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from skyrl_core.training.batch import deal, weigh_episodes
from skyrl_core.trajectory import Episode, GroupSummary
from tests.support.gradients import LOSSES, OPTIMIZER, TEMPERATURE, WINDOW, as_samples, awkward_groups, run_ranks
from tests.support.models import save_tiny_model

pytestmark = pytest.mark.slow
REDUCTIONS = ["token_mean", "sequence_mean", "seq_mean_token_sum_norm", "seq_mean_token_sum_norm_global"]
MICRO_BATCH_SIZES = [1, 3, 100]
GROUPS = awkward_groups(with_kept_sets=True)
# Settings that differ, the loss, and the batch.
VARIANTS = {
    "sampler": ({}, "sampler", GROUPS),
    "uncorrected": ({}, "uncorrected", GROUPS),
    "whole vocabulary": ({}, "learner", awkward_groups(with_kept_sets=False)),
    "checkpointing": ({"gradient_checkpointing": True}, "learner", GROUPS),
    "no resharding": ({"reshard_after_forward": False}, "learner", GROUPS),
    "replicas": ({"shards": 1}, "learner", GROUPS),
}


def reference_loss(model, groups, reduction, loss="learner"):
    rows = []  # summed token loss, trained tokens, advantage
    for group in groups:
        valid = [episode for episode in group if episode.treatment != "mask"]
        for episode in valid:
            others = [other.reward for other in valid if other is not episode]
            advantage = episode.reward - sum(others) / len(others) if len(valid) >= 4 else 0
            losses = []
            for branch in episode.branches if episode.treatment == "passthrough" else []:
                ids = [token for turn in branch for token in turn.context_ids + turn.reply.token_ids]
                logits, position = model(torch.tensor([ids])).logits[0] / TEMPERATURE, 0
                for turn in branch:
                    position += len(turn.context_ids)
                    for index, token in enumerate(turn.reply.token_ids):
                        row = logits[position - 1]
                        logprob = row[token] - (row[turn.reply.kept[index]] if turn.reply.kept else row).logsumexp(0)
                        ratio = (logprob - turn.reply.logprobs[index]).exp()
                        if loss == "sampler":
                            losses.append(-min(ratio * advantage, ratio.clamp(0.8, 1.05) * advantage))
                        else:  # REINFORCE, which has the same gradient
                            losses.append(-(min(ratio.item(), 2) if loss == "learner" else 1) * advantage * logprob)
                        position += 1
            rows.append((sum(losses), len(losses), advantage))
    total = sum(row[0] for row in rows)
    return {
        "token_mean": total / sum(row[1] for row in rows),
        "sequence_mean": sum(summed / tokens for summed, tokens, _ in rows if tokens) / len(rows),
        "seq_mean_token_sum_norm": total / (len(rows) * WINDOW),
        "seq_mean_token_sum_norm_global": total / (sum(row[2] != 0 for row in rows) * WINDOW),
    }[reduction]


def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64, attn_implementation="eager").eval()


def reference_gradient(folder, groups, reduction, loss="learner"):
    model = reference_model(folder)
    reference_loss(model, groups, reduction, loss).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def relative_error(tensors, expected):
    """Of the worst tensor, so that a small one cannot hide behind the others."""
    assert tensors.keys() == expected.keys()
    errors = torch.stack([(tensors[name] - value).norm() / value.norm() for name, value in expected.items()])
    return errors.max().item()


def plans(groups, reduction, ranks, size):
    summaries = [GroupSummary([e.summary() for e in group], 0, str(index)) for index, group in enumerate(groups)]
    algorithm = SimpleNamespace(loss_reduction=reduction, rloo_n_min_group_size=4)
    return as_samples(groups, deal(weigh_episodes(summaries, algorithm, WINDOW), ranks, size))


def cases(ranks):
    found = {(r, size): ({}, plans(GROUPS, r, ranks, size), 0) for r in REDUCTIONS for size in MICRO_BATCH_SIZES}
    for name, (changes, loss, groups) in VARIANTS.items():
        found[name] = (changes | {"loss": LOSSES[loss]}, plans(groups, "sequence_mean", ranks, 2), 0)
    found["steps"] = ({}, plans(GROUPS, "token_mean", ranks, 4), 2)
    masked = [[Episode(episode.branches, None, "mask", "Error") for episode in group] for group in GROUPS]
    found["all masked"] = ({}, plans(masked, "token_mean", ranks, 4), 1)
    found["only dummies"] = ({}, [[[]]] * ranks, 1)
    poisoned = plans(GROUPS, "token_mean", ranks, 4)
    poisoned[-1][0][0] = replace(poisoned[-1][0][0], advantage=math.nan)
    found["not finite"] = ({}, poisoned, 1)
    return found


@pytest.fixture(scope="module")
def tiny_qwen(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "qwen3", sliding_layers=1)


@pytest.fixture(scope="module")
def results(tmp_path_factory, tiny_qwen):
    return {ranks: run_ranks(tmp_path_factory.mktemp("ranks"), ranks, tiny_qwen, cases(ranks)) for ranks in (1, 2)}


def test_the_cases_leave_a_rank_without_work():
    assert [] in plans(GROUPS, "token_mean", 2, 1)[1]


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_the_gradient_does_not_depend_on_the_layout(results, tiny_qwen, reduction):
    expected = reference_gradient(tiny_qwen, GROUPS, reduction)
    assert "lm_head.weight" not in expected  # tied
    first_metrics, first_gradient = results[1][reduction, 1]
    for ranks in (1, 2):
        for size in MICRO_BATCH_SIZES:
            metrics, gradient = results[ranks][reduction, size]
            assert relative_error(gradient, expected) < 1e-4
            assert relative_error(gradient, first_gradient) < 1e-4
            assert metrics == pytest.approx(first_metrics, rel=1e-4)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_equal_the_reference(results, tiny_qwen, name):
    _, loss, groups = VARIANTS[name]
    expected = reference_gradient(tiny_qwen, groups, "sequence_mean", loss)
    for ranks in (1, 2):
        metrics, gradient = results[ranks][name]
        assert relative_error(gradient, expected) < 1e-4
        assert (metrics["policy/clip_fraction"] > 0) == (loss == "sampler")


def test_two_steps_equal_clipped_adamw(results, tiny_qwen):
    model, start = reference_model(tiny_qwen), dict(reference_model(tiny_qwen).named_parameters())
    options = dict(OPTIMIZER)
    limit, norms = options.pop("max_grad_norm"), []
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    for _ in range(2):
        optimizer.zero_grad()
        reference_loss(model, GROUPS, "token_mean").backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), limit).item())
        optimizer.step()
    assert min(norms) > limit
    for ranks in (1, 2):
        metrics, weights = results[ranks]["steps"]
        assert [step["policy/grad_norm"] for step in metrics] == pytest.approx(norms, rel=1e-3)
        assert all(weight.dtype == torch.float32 for weight in weights.values())
        moved = {name: weight - start[name] for name, weight in weights.items()}
        assert relative_error(moved, {name: value - start[name] for name, value in model.named_parameters()}) < 1e-2


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["all masked", "only dummies", "not finite"])
def test_no_update_without_a_usable_gradient(results, tiny_qwen, ranks, name):
    (metrics,), weights = results[ranks][name]
    assert metrics["policy/updated"] == 0
    assert all(map(math.isfinite, metrics.values())) == (name != "not finite")
    for key, before in AutoModelForCausalLM.from_pretrained(tiny_qwen).named_parameters():
        assert torch.equal(weights[key], before)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_on_gpus_the_gradient_is_close_and_the_masters_are_fp32(tmp_path, tiny_qwen):
    ranks = min(torch.cuda.device_count(), 2)
    batch = plans(GROUPS, "token_mean", ranks, 3)
    found = run_ranks(tmp_path, ranks, tiny_qwen, {"gradient": ({}, batch, 0), "step": ({}, batch, 1)}, "cuda")
    assert relative_error(found["gradient"][1], reference_gradient(tiny_qwen, GROUPS, "token_mean")) < 0.2  # bfloat16
    assert found["step"][0][0]["policy/updated"] == 1
    assert all(weight.dtype == torch.float32 for weight in found["step"][1].values())
