"""The learner's CUDA branch on fake tensors: every family, layout and feature, and faults that must be noticed."""

from collections import Counter

import pytest
from transformers import AutoConfig, Qwen3Config

from skyrl_core.learner.sharding import ModelSettings
from skyrl_core.mesh import Mesh
from skyrl_core.models import families as listed
from tests.support.fake_cuda import faults, parking
from tests.support.fake_cuda.cases import TREE, case, family_cases, feature_cases, layout_cases
from tests.support.fake_cuda.fast_paths import COMPILED_GRAPH, paths_in_use, without_inductor
from tests.support.fake_cuda.learner import episodes
from tests.support.fake_cuda.process import CaseFailedError, trace_all
from tests.support.fake_cuda.proof import prove_gpu
from tests.support.families import FAMILIES
from tests.support.models import save_tiny_model

DENSE = ("llama", "qwen2", "qwen3")
LAYOUTS = ("one rank", "shards", "idle rank", "hybrid sharding", "context parallel", "tensor parallel")
FEATURES = (
    "LoRA with KL",
    "critic and reference",
    "teacher",
    "router replay",
    "bitmaps",
    "fine-tuning with Muon",
    "GSPO with reasoning",
    "spread episode",
    "tenants",
    "parked",
    "fast paths",
    "wide heads",
)
REFUSED = {
    faults.key_places_on_the_host: "index_select needs all its tensors on the GPU, at learner/attention.py",
    faults.sources_on_the_host: "index_select needs all its tensors on the GPU, at learner/packing.py",
    faults.bounds_in_int64: "_varlen_attn needs contiguous bounds in int32",
    faults.longest_sequence_too_short: "_varlen_attn needs the length of the longest sequence",
    faults.head_in_two_dtypes: "bmm needs one dtype",
    faults.host_tensor_in_nccl: "allreduce_ needs all its tensors on the GPU, at learner/parallel.py",
}
COUNTED = {
    faults.reading_a_number: {("sync", "_local_scalar_dense"): 1},
    faults.selecting_by_a_mask: {("sync", "index"): 1},
    faults.blocking_copies: {("copy", "to_gpu"): 3},
    faults.copies_from_pageable_memory: {("copy", "to_gpu"): 3},
}
# One layer of Qwen3-8B, with its embedding and its head.
WIDE_SIZES = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
WIDE_PARAMETERS = 2 * 151_936 * 4096 + 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288)
TOKENS = 8192


@pytest.fixture(scope="module")
def folders(tiny_family, tiny_qwen, tiny_llama, tmp_path_factory):
    qwen2 = save_tiny_model(tmp_path_factory.mktemp("qwen2"), "qwen2")
    return {"qwen3": tiny_qwen, "llama": tiny_llama, "qwen2": qwen2} | {name: tiny_family(name) for name in FAMILIES}


@pytest.fixture(scope="module")
def traces(folders, tmp_path_factory):
    dense = folders["qwen3"]
    cases = family_cases(folders)
    cases |= layout_cases(dense, folders["qwen3_moe"], folders["qwen3_5"])
    cases |= feature_cases(dense, folders["qwen3_moe"])
    cases |= {fault: case(dense, options={"around": fault}) for fault in REFUSED | COUNTED}

    real_size, wide_heads = tmp_path_factory.mktemp("configs"), tmp_path_factory.mktemp("configs")
    Qwen3Config(**WIDE_SIZES, num_hidden_layers=1).save_pretrained(real_size)
    cases["real size"] = case(ModelSettings(str(real_size), mesh=Mesh(max_shards=4)), [episodes(TOKENS)], ranks=8)
    AutoConfig.from_pretrained(dense, head_dim=512).save_pretrained(wide_heads)  # as in Gemma 4's global layers
    cases["wide heads"] = case(wide_heads)
    cases["fast paths"] = case(
        dense,
        [TREE, []],
        phases=(paths_in_use, "step", "score"),
        options={"around": without_inductor},
        max_tokens=512,
        compile_layers=True,
        selective_checkpointing=True,
    )
    cases["parked"] = case(dense, ranks=3, phases=parking.PHASES)
    cases["proof"] = prove_gpu
    return trace_all(cases)


def waits_in_passes(trace):
    """Counts the host's waits between a forward pass and the end of its backward pass, by kind and operation."""
    counts = Counter()
    for name, phase in trace.phases.items():
        if name != "load":
            for wait, count in phase.waits_in_passes.items():
                counts[wait.kind, wait.operation] += count
    return counts


def test_every_listed_family_has_a_case(folders):
    covered = {listed.family_of(AutoConfig.from_pretrained(folder).model_type) for folder in folders.values()}
    assert covered == set(listed.FAMILIES)


@pytest.mark.parametrize("family", DENSE + FAMILIES)
def test_a_family_trains_with_the_flash_kernel_and_is_gathered_for_a_sync(traces, family):
    trace = traces[family]
    assert trace.metrics["policy/updated"] == 1
    assert trace.phases["step"].kernels["_varlen_attn_backward"]
    assert trace.phases["step"].kernels["_fused_adamw_"]
    assert {each.dtype for each in trace.phases["sync"].collectives} == {"bfloat16"}


@pytest.mark.parametrize("name", DENSE + FAMILIES + LAYOUTS + FEATURES)
def test_the_host_never_waits_between_forward_and_backward(traces, name):
    trace = traces[name]
    assert any(each.in_pass for phase in trace.phases.values() for each in phase.collectives) or name == "one rank"
    assert not waits_in_passes(trace), [phase.waits_in_passes for phase in trace.phases.values()]


def test_a_further_micro_batch_adds_no_wait_anywhere(traces):
    one, two = (traces[name].phases["step"] for name in ("qwen3", "shards"))
    assert two.kernels["_varlen_attn_backward"] == 2 * one.kernels["_varlen_attn_backward"]
    assert two.waits == one.waits


@pytest.mark.parametrize(
    ("name", "operations"),
    [
        ("expert parallel", {"to_host"}),  # the sizes of the exchange
        ("cpu_offload", {"to_host", "synchronize"}),  # the gradients, which the host adds up
        ("padded rows", {"_local_scalar_dense"}),  # transformers looks for packed sequences before the first layer
        ("experts on an A100", {"_grouped_mm"}),  # the offsets, for torch's loop over the experts
    ],
)
def test_the_layouts_that_must_wait_do_so_only_for_what_they_need(traces, name, operations):
    assert set(waits_in_passes(traces[name])) == {("sync", operation) for operation in operations}


def test_a_rank_without_samples_makes_the_same_collectives(traces):
    assert traces["idle rank"].phases["step"].collectives == traces["shards"].phases["step"].collectives


def test_replicas_add_up_their_gradients_once_and_in_float32(traces):
    in_passes = [each for each in traces["hybrid sharding"].phases["step"].collectives if each.in_pass]
    counts = Counter((each.operation, each.dtype) for each in in_passes if "reduce" in each.operation)
    groups = 3  # two layers, and the embedding with the head
    assert counts == {("reduce_scatter_base", "float32"): 2 * groups, ("allreduce", "float32"): groups}


def test_heads_that_flash_cannot_take_get_a_fused_kernel_too(traces):
    kernels = traces["wide heads"].phases["step"].kernels
    assert kernels["_scaled_dot_product_efficient_attention_backward"] and not kernels["_varlen_attn"]


def test_a_separate_reference_waits_once_for_all_its_logprobs(traces):
    assert traces["separate reference"].phases["score_apart"].waits.total() == 1


def test_the_fast_paths_pass_their_start_up_and_act_in_the_step(traces):
    trace = traces["fast paths"]
    assert trace.metrics["notices"] == []
    assert trace.metrics["paths"] == "flash2, compiled layers, selective checkpointing"
    fast, plain = trace.phases["step"].kernels, traces["idle rank"].phases["step"].kernels
    assert plain["_varlen_attn"] == 2 * fast["_varlen_attn"] == 2 * fast["_varlen_attn_backward"]
    assert fast[COMPILED_GRAPH] and trace.phases["score"].kernels[COMPILED_GRAPH]


def test_the_command_that_proves_a_gpu_runs_its_cuda_branch(traces):
    of_shape, of_family, speed = traces["proof"]
    assert "in the gradient [flash2]" in of_shape and "in the gradient [flash2]" in of_family
    assert "tokens/s" in speed and "from the predicted" in speed


def test_the_traced_memory_is_that_of_the_shards(traces):
    load, step = traces["real size"].phases.values()
    shard = 4 * WIDE_PARAMETERS / 4
    assert load.allocated_after == pytest.approx(shard, rel=0.001)
    assert step.allocated_after == pytest.approx(3 * shard, rel=0.001)  # with two moments, and no gradient
    gathered_in_bfloat16 = 2 * 2 * 151_936 * 4096
    assert step.peak > 4 * shard + gathered_in_bfloat16


@pytest.mark.parametrize("fault", REFUSED)
def test_a_planted_fault_is_refused(traces, fault):
    with pytest.raises(CaseFailedError, match=REFUSED[fault]):
        traces[fault]


@pytest.mark.parametrize("fault", COUNTED)
def test_a_planted_wait_is_counted(traces, fault):
    assert waits_in_passes(traces[fault]) == COUNTED[fault]


def test_a_parked_learner_leaves_the_gpu_and_comes_back_whole(traces):
    held = {name: phase.allocated_after for name, phase in traces["parked"].phases.items()}
    assert held["park_moments"] < 0.4 * held["step"]
    assert held["export"] == held["park"] < 0.05 * held["step"]
    assert held["unpark"] == held["step"]
