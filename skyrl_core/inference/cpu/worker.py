"""vLLM's CPU worker, with torch functions in place of the kernels that the wheel lacks."""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm import _cpu_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.oracle import unquantized as experts_oracle
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.worker.cpu import logprob, sampler, standalone_model_runner
from vllm.v1.worker.cpu_worker import CPUWorker

from skyrl_core.inference.cpu import MOST_THREADS_VARIABLE, attention, batching, layers, sampling
from skyrl_core.inference.cpu.idle_cores import IdleCores
from skyrl_core.inference.cpu.packed_weights import PackedWeights
from skyrl_core.inference.cpu.runner import RoutingRunner

# Each has the name and the argument order of the function in `vllm._cpu_ops` that it replaces.
_KERNELS = (
    attention.cpu_attn_get_scheduler_metadata,
    attention.cpu_attn_reshape_and_cache,
    attention.cpu_attention_with_kv_cache,
    batching.prepare_prefill_inputs_cpu,
    batching.get_prompt_logprobs_token_ids_cpu,
    batching.prepare_pos_seq_lens_cpu,
    batching.prepare_mrope_positions_cpu,
    batching.combine_sampled_and_draft_tokens_cpu,
    batching.post_update_cpu,
    batching.gather_block_table_cpu,
    batching.compute_slot_mapping_cpu,
    sampling.gumbel_sample_cpu,
)
_attention_forward = CPUAttentionBackendImpl.forward
_packed = PackedWeights()


class TorchCpuWorker(CPUWorker):
    """The worker that installs our kernels in the model's process before vLLM builds the model."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        install_kernels()
        super().__init__(*args, **kwargs)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        """Also has the model's `load_weights`, through which every sync and reload goes, drop the packed copies."""
        super().load_model(*args, **kwargs)
        model = self.model_runner.get_model()
        load_weights = model.load_weights

        def load_and_forget(*args: Any, **kwargs: Any) -> Any:
            _packed.forget()
            return load_weights(*args, **kwargs)

        model.load_weights = load_and_forget

    def reset_weights(self) -> None:
        """Also drops the packed copies."""
        _packed.forget()
        super().reset_weights()


def install_kernels() -> None:
    """Puts our kernels in the place of vLLM's compiled ones."""
    for kernel in _KERNELS:
        setattr(_cpu_ops, kernel.__name__, kernel)
    standalone_model_runner.StandaloneCPUModelRunner = RoutingRunner
    sampler.apply_top_k_top_p = sampling.apply_top_k_top_p
    sampler.CPUSamplingMaskTensors.from_logits = staticmethod(_sampling_masks)
    logprob.compute_token_logprobs = sampling.token_logprobs
    logprob._compute_token_ranks = sampling.token_ranks
    layer_utils.cpu_unquantized_gemm = partial(_gemm, IdleCores(int(os.environ.get(MOST_THREADS_VARIABLE, 0))))
    # vLLM would put packed weights in the place of the plain ones, which a sync must be able to overwrite.
    layer_utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: None
    experts_oracle.backend_to_kernel_cls = lambda backend: [layers.TorchExperts]
    gdn_attention.register_cpu_gdn_attention_ops()  # now, since it would trip over ours later
    torch.ops.vllm.cpu_gdn_attention_core = layers.cpu_gdn_attention_core  # type: ignore[attr-defined]
    # Our attention takes blocks and heads of any size.
    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [MultipleOf(1)])
    CPUAttentionBackend.get_supported_head_sizes = staticmethod(list)
    CPUAttentionBackendImpl.forward = _forward_keeping_sinks
    torch.ops._C.init_cpu_memory_env = lambda nodes: None  # type: ignore[attr-defined]


def _gemm(cores: IdleCores, layer: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    cores.adjust()
    return _packed.linear(inputs, weight, bias)


def _sampling_masks(logits: Tensor, first_rows: Tensor, num_sampled: Tensor, max_kept: int) -> Any:
    """Records the kept sets as vLLM would. Without speculative decoding, each request has one row of logits."""
    vocabulary = logits.shape[1]
    width = min(max_kept, vocabulary, sampler.MAX_COMPACT_SUPPORT)
    return sampler.CPUSamplingMaskTensors(*sampling.kept_sets(logits, num_sampled > 0, width), vocabulary)


def _forward_keeping_sinks(self: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs vLLM's attention, which would replace fp16 sinks with a copy that no sync reaches."""
    sinks = self.sinks
    output = _attention_forward(self, *args, **kwargs)
    self.sinks = sinks
    return output
