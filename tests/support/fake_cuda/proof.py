"""The command that proves a GPU, on a fake one."""

import tempfile
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

from scripts.bench import learner_gpu_parts as parts
from tests.support.fake_cuda.device import fake_gpu


def prove_gpu():
    """Runs each kind of part of `scripts.bench.learner_gpu` on the toy model, and returns the verdicts' texts."""
    with tempfile.TemporaryDirectory() as folder:
        bench = parts.Bench(Path(folder), "cuda", "toy", layers=1, tokens=256)
        parts.prepare(replace(bench, device="cpu"))  # weights without data cannot be written
        # `Module.to` would otherwise untie weights that become fake, which it does not on a GPU.
        swapping = patch.object(torch.__future__, "_swap_module_params_on_conversion", True)
        with fake_gpu(), patch.object(torch.nn.Module, "to", swapping(torch.nn.Module.to)):
            verdicts = [
                parts.shape_equality(bench, {}),
                parts.family_equality(bench, "llama", {}),
                parts.speed(bench, {}),
            ]
    return [verdict.text for verdict in verdicts]
