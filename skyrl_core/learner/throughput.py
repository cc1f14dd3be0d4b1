"""Tokens a second, MFU and the peak of GPU memory.

Only useful work counts: a shared token once, and nothing that is recomputed or padding.
"""

import time
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from skyrl_core.cpu_linear import linear
from skyrl_core.learner.packing import PackedBatch
from skyrl_core.models.architecture import attention_shapes

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets, by a part of the device's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
_NO_WINDOW = 2**62


class ThroughputMeter:
    """Counts the tokens and the floating-point operations of the policy's training passes."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._device = device
        self._vocabulary, self._hidden = model.get_output_embeddings().weight.shape
        self._active_parameters = _active_parameters(model)
        self._widths_by_window: Counter[int] = Counter()
        """The summed widths of the attention layers, by how far back they see."""
        for shape in attention_shapes(model.config.get_text_config()):
            self._widths_by_window[shape.window or _NO_WINDOW] += shape.heads * shape.head_size
        # These stay on the device, so that counting never waits for it.
        self._tokens = torch.zeros((), dtype=torch.float64, device=device)
        self._flop = torch.zeros((), dtype=torch.float64, device=device)
        self._measured_peak = 0.0

    def add(self, batch: PackedBatch, *, full_vocabulary: bool) -> None:
        """Counts one forward and backward pass. `full_vocabulary` says that the head computed every token's logit."""
        tokens = batch.is_real.sum(dtype=torch.float64)
        keys = (batch.position_ids + 1) * batch.is_real
        attended = sum(width * keys.clamp(max=window).sum() for window, width in self._widths_by_window.items())
        logits = self._vocabulary if full_vocabulary or batch.kept_ids is None else batch.kept_ids.shape[1]
        products = self._active_parameters * tokens + logits * self._hidden * len(batch.sources)
        self._tokens += tokens
        self._flop += 6 * products + 12 * attended

    def take(self, seconds: float) -> dict[str, float]:
        """Returns the metrics of all ranks since the last call, which was `seconds` of work ago. It is a collective."""
        totals = torch.stack([self._tokens, self._flop, torch.full_like(self._flop, self._peak_flops())])
        self._tokens.zero_()
        self._flop.zero_()
        dist.all_reduce(totals)
        tokens, flop, peak = totals.tolist()
        return {
            "learner/tokens": tokens,
            "learner/tokens_per_sec": tokens / seconds,
            "learner/mfu": flop / seconds / peak,
            **self._take_memory_peaks(),
        }

    def _take_memory_peaks(self) -> dict[str, float]:
        """Returns the largest of the ranks' peaks since the last call. A CPU has none."""
        if self._device.type != "cuda":
            return {}
        own = [torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]
        torch.cuda.reset_peak_memory_stats()
        peaks = torch.tensor(own, device=self._device)
        dist.all_reduce(peaks, dist.ReduceOp.MAX)
        allocated, reserved = peaks.tolist()
        return {"learner/gpu_peak_allocated_gib": allocated / 2**30, "learner/gpu_peak_reserved_gib": reserved / 2**30}

    def _peak_flops(self) -> float:
        """Returns the data sheet's speed, or without one that of the fastest matrix product so far."""
        on_gpu = self._device.type == "cuda"
        for part, tflops in _PEAK_TFLOPS.items():
            if on_gpu and part in torch.cuda.get_device_name():
                return tflops * 1e12
        size = 4096 if on_gpu else 512
        matrix = torch.ones(size, size, dtype=torch.bfloat16 if on_gpu else torch.float32, device=self._device)
        for _ in range(8):
            began = time.perf_counter()
            linear(matrix, matrix)[0, 0].item()
            self._measured_peak = max(self._measured_peak, 2 * size**3 / (time.perf_counter() - began))
        return self._measured_peak


def _active_parameters(model: Any) -> float:
    """Counts the parameters that one token is multiplied with, outside the embedding and the head."""
    embeddings = [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]
    tables = {id(module.weight) for module in (*embeddings, model.get_output_embeddings())}
    config = model.config.get_text_config()
    active_experts = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
    counts = []
    for name, weight in model.named_parameters():
        if id(weight) in tables:
            continue
        count = weight.numel()
        if not weight.requires_grad:  # it skips one product in three
            count *= 2 / 3
        if ".experts." in name and weight.ndim == 3:  # experts are stacked along the first axis
            count *= active_experts / len(weight)
        counts.append(count)
    return sum(counts)
