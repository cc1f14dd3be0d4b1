"""Both ways of attending over a tree against one dense mask, and the count of FLOP against torch's."""

from unittest.mock import Mock

import pytest
import torch
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from skyrl_core.learner import attention, sinks
from skyrl_core.learner.attention import Segments, attention_by_segment, flash_attention
from skyrl_core.learner.packing import Sample, pack
from skyrl_core.learner.throughput import ThroughputMeter
from skyrl_core.trajectory import Reply, Turn
from tests.support.family_gradients import SAMPLES, new_learner
from tests.support.fast_paths import flash_as_documented
from tests.support.reference import check_tree_attention


@pytest.mark.parametrize("window", [None, 1, 13])
@pytest.mark.parametrize("copies", [1, 8])
@pytest.mark.parametrize("attend", [flash_attention, attention_by_segment])
def test_a_token_sees_what_comes_before_it_in_its_sequences(monkeypatch, attend, window, copies):
    monkeypatch.setattr(attention, "varlen_attn", flash_as_documented)
    check_tree_attention(monkeypatch, attend, window, copies, device="cpu", dtype=torch.float32, tolerance=1e-4)


@pytest.mark.parametrize(("window", "copies"), [(None, 8), (13, 1)])
@pytest.mark.parametrize("kind", ["sinks", "latent"])
@pytest.mark.parametrize("attend", [flash_attention, attention_by_segment])
def test_sinks_and_narrower_values_have_the_right_gradient(monkeypatch, attend, kind, window, copies):
    monkeypatch.setattr(attention, "varlen_attn", flash_as_documented)
    monkeypatch.setattr(sinks, "_MAX_SCORES", 2000)
    options = {"device": "cpu", "dtype": torch.float32, "tolerance": 1e-4}
    check_tree_attention(monkeypatch, attend, window, copies, kind=kind, **options)


def without_the_second_call(kernel, q, k, v, sink_scores, scale):
    output, logsumexp = kernel(q, k, v)
    return output * (logsumexp.T - sink_scores).sigmoid()[..., None]


def aligned_with_the_first_key(q, k, v, query_bounds, key_bounds, most_queries, most_keys, **options):
    own = torch.cat([start + torch.arange(size) for start, size in zip(key_bounds, query_bounds.diff(), strict=False)])
    return flash_as_documented(q, k[own], v[own], query_bounds, query_bounds, most_queries, most_queries, **options)


@pytest.mark.parametrize(
    ("family", "changes", "problem"),
    [
        ("gpt_oss", {}, None),
        ("gpt_oss", {"kernel_with_sinks": without_the_second_call}, "relative error"),
        ("mixtral", {"varlen_attn": aligned_with_the_first_key}, "relative error"),
        ("mixtral", {"varlen_attn": None}, "TypeError"),
    ],
)
def test_the_flash_kernel_is_used_only_if_it_proves_right(
    one_rank, monkeypatch, caplog, tiny_family, family, changes, problem
):
    expected = new_learner(tiny_family(family)).logprobs(SAMPLES)
    for name, value in ({"varlen_attn": flash_as_documented, "has_flash_kernel": lambda *_: True} | changes).items():
        monkeypatch.setattr(attention, name, value)
    learner = new_learner(tiny_family(family))
    assert problem in caplog.text if problem else not caplog.text

    monkeypatch.setattr(attention, "flash_attention", flash := Mock(wraps=flash_attention))
    assert learner.logprobs(SAMPLES) == pytest.approx(expected, abs=1e-4)
    assert flash.called == (problem is None)


@pytest.mark.parametrize("window", [None, 100])
def test_no_mask_is_held(window):
    inputs = [torch.randn(1, 1, 8192, 8, requires_grad=True) for _ in range(3)]
    segments = Segments([6144, 2048], [(), (0,)], torch.device("cpu"), None)
    with profile(profile_memory=True) as seen:
        attention_by_segment(*inputs, segments, None, window).sum().backward()
    assert 8192 * 8 * 4 <= max(event.self_cpu_memory_usage for event in seen.events()) < 2048 * 8192 / 2


def test_the_flop_of_mfu_are_those_that_torch_counts(tiny_llama, monkeypatch):
    model, length = AutoModelForCausalLM.from_pretrained(tiny_llama, attn_implementation="eager"), 200
    reply = Reply([1] * length, [0.0] * length, [0] * length, None, "stop")
    batch = pack([Sample([[Turn([1], reply)]], 1, 1)], torch.device("cpu"))
    with FlopCounterMode(display=False) as counter:
        model(batch.input_ids).logits.sum().backward()
    hidden_pairs = 12 * 2 * 4 * 32 * length * (length - 1) / 2  # eager attention computes what its mask hides too
    meter = ThroughputMeter(model, torch.device("cpu"))
    meter.add(batch, full_vocabulary=True)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda _: None)
    monkeypatch.setattr(meter, "_peak_flops", lambda: 1e9)
    found = meter.take(2)
    assert found["learner/mfu"] == pytest.approx((counter.get_total_flops() - hidden_pairs) / 2e9, rel=0.01)
    assert found["learner/tokens_per_sec"] == length / 2
