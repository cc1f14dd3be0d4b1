"""A rank's predicted peak, against the real learner's on a fake GPU. The models have their widths, and few layers."""

import pytest

from tests.support.fake_cuda.process import trace_all
from tests.support.memory import predicted_case, save_config

POLICY = "trainer.policy"
NO_CHECKPOINTING = "trainer.gradient_checkpointing=false"
KL = "trainer.algorithm={use_kl_loss:true,kl_loss_coef:0.01}"
NO_TOP_K = "generator.sampling_params={top_k:-1,top_p:1.0}"
EXPERTS = f"{POLICY}.fsdp_config.expert_model_parallel_size"
SMALL = {"num_hidden_layers": 2, "vocab_size": 16384}
HYBRID = SMALL | {"layer_types": ["full_attention", "linear_attention"]}
ONE_LAYER = {"num_hidden_layers": 1}

# The model, changes to it, overrides, the row's tokens and the ranks.
CASES = {
    "replicas": ("Qwen3-8B", SMALL, [f"{POLICY}.fsdp_config.fsdp_size=4"], 8192, 8),
    "selective": ("Qwen3-0.6B", SMALL | {"num_hidden_layers": 6}, ["trainer.selective_checkpointing=true"], 8192, 4),
    "a reference": ("Qwen3-0.6B", ONE_LAYER, [KL], 2048, 2),
    "an entropy term": ("Qwen3-0.6B", ONE_LAYER, ["trainer.algorithm.use_entropy_loss=true"], 2048, 1),
    "a critic": ("Qwen2.5-7B", SMALL | ONE_LAYER, ["trainer.algorithm.advantage_estimator=gae"], 4096, 4),
    "a teacher": ("Qwen3-0.6B", SMALL | ONE_LAYER, [], 4096, 2),
    "LoRA": ("Qwen3-1.7B", SMALL, [f"{POLICY}.model.lora.rank=32", NO_CHECKPOINTING], 4096, 1),
    "offloaded": ("Qwen3-0.6B", SMALL, [f"{POLICY}.fsdp_config.cpu_offload=true"], 8192, 8),
    "context and tensor": (
        "Llama-3.1-8B",
        SMALL,
        [f"{POLICY}.tensor_parallel_size=2", f"{POLICY}.sequence_parallel_size=2", NO_TOP_K],
        16384,
        8,
    ),
    "divided experts": ("Qwen3-30B-A3B", SMALL, [f"{EXPERTS}=4"], 8192, 8),
    "hybrid": ("Qwen3.5-9B", HYBRID, [], 1024, 32),
    "wrapped": ("Gemma-3-4B", SMALL, [NO_CHECKPOINTING], 4096, 4),
}


@pytest.fixture(scope="module")
def peaks(tmp_path_factory):
    """Returns each case's prediction, and all the traces."""
    folder = tmp_path_factory.mktemp("models")
    teachers = {"a teacher": save_config(folder / "teacher", "Qwen3-32B", **SMALL)}
    cases = {}
    predictions = {}
    for name, (model, changes, overrides, tokens, ranks) in CASES.items():
        policy = save_config(folder / name.replace(" ", "_"), model, **changes)
        cases[name], predictions[name] = predicted_case(policy, overrides, tokens, ranks, teachers.get(name))
    return predictions, trace_all(cases)


@pytest.mark.parametrize("name", CASES)
def test_the_prediction_is_within_a_tenth_of_the_trace(peaks, name):
    """So is the part beyond the shards, which are easy to count and would otherwise hide its error."""
    predictions, traces = peaks
    predicted = predictions[name]
    traced = traces[name].phases["step"].peak
    assert predicted.peak == pytest.approx(traced, rel=0.1)
    assert predicted.working == pytest.approx(traced - predicted.state, rel=0.1)
