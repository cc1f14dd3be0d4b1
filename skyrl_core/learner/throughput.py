"""Tokens a second and MFU. Only useful work counts: a shared token once, and nothing that is recomputed or padding."""

import time
from typing import Any

import torch
import torch.distributed as dist

from skyrl_core.cpu_linear import linear
from skyrl_core.learner.packing import PackedBatch

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets, by a part of the device's name. The first match counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


class Meter:
    def __init__(self, model: Any, device: torch.device) -> None:
        config, self._device = model.config.get_text_config(), device
        self._vocabulary, self._hidden = model.get_output_embeddings().weight.shape
        tables = {id(module.weight) for module in (model.get_input_embeddings(), model.get_output_embeddings())}
        active = getattr(config, "num_experts_per_tok", 1)
        # Experts are stacked along the first axis of one tensor. A frozen weight skips one product in three.
        self._parameters = sum(
            weight.numel()
            * (1 if weight.requires_grad else 2 / 3)
            * (active / len(weight) if ".experts." in name and weight.ndim == 3 else 1)
            for name, weight in model.named_parameters()
            if id(weight) not in tables
        )
        heads, window = config.num_attention_heads, getattr(config, "sliding_window", None)
        self._attention_width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
        usual = ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
        kinds = getattr(config, "layer_types", None) or usual
        self._layers_by_window = {2**62: kinds.count("full_attention"), window or 0: kinds.count("sliding_attention")}
        self._totals = torch.zeros(2, dtype=torch.float64, device=device)  # tokens and FLOP
        self._peak = 0.0

    def add(self, batch: PackedBatch, *, whole_head: bool) -> None:
        """For a forward and a backward pass."""
        depths = batch.position_ids[batch.is_real]
        pairs = sum(layers * (depths + 1).clamp(max=window).sum() for window, layers in self._layers_by_window.items())
        rows = self._vocabulary if whole_head or batch.kept_ids is None else batch.kept_ids.shape[1]
        products = self._parameters * len(depths) + rows * self._hidden * len(batch.sources)
        self._totals[0] += len(depths)
        self._totals[1] += 6 * products + 12 * self._attention_width * torch.as_tensor(pairs).double()

    def take(self, seconds: float) -> dict[str, float]:
        """A collective. Of all ranks, since the last call."""
        totals = torch.cat([self._totals, self._totals.new_tensor([self._peak_flops()])])
        self._totals.zero_()
        dist.all_reduce(totals)
        tokens, flop, peak = totals.tolist()
        return {
            "learner/tokens": tokens,
            "learner/tokens_per_sec": tokens / seconds,
            "learner/mfu": flop / seconds / peak,
        }

    def _peak_flops(self) -> float:
        """Without a data sheet, the speed of the fastest matrix product so far."""
        on_gpu = self._device.type == "cuda"
        for part, tflops in _PEAK_TFLOPS.items():
            if on_gpu and part in torch.cuda.get_device_name():
                return tflops * 1e12
        size, dtype = (4096, torch.bfloat16) if on_gpu else (512, torch.float32)
        matrix = torch.ones(size, size, dtype=dtype, device=self._device)
        for _ in range(8):
            began = time.perf_counter()
            linear(matrix, matrix)[0, 0].item()
            self._peak = max(self._peak, 2 * size**3 / (time.perf_counter() - began))
        return self._peak
