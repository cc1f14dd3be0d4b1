"""Runs the real learner as one rank on a fake GPU, and traces its phases."""

import gc
import random
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from skyrl_core.learner import loading
from skyrl_core.learner.critic import Critic
from skyrl_core.learner.export import ModelExport, _gather, gathered
from skyrl_core.learner.learner import Learner, LearnerSettings
from skyrl_core.learner.logprobs import LogprobModel
from skyrl_core.learner.packing import Sample
from skyrl_core.models.architecture import build_model, read_config
from skyrl_core.models.stored_weights import StoredWeights
from skyrl_core.tinker.learner.any_targets import AnyTargetModel
from skyrl_core.trajectory import Reply, Turn
from tests.support.fake_cuda.device import fake_gpu
from tests.support.fake_cuda.driver import H100, Gpu
from tests.support.fake_cuda.ledger import Phase


@dataclass(frozen=True)
class Case:
    """One rank's work. A model's folder needs only a `config.json`, and `settings.device` must be `cuda`."""

    settings: LearnerSettings
    micro_batches: Sequence[Sequence[Sample]]
    """The one mini-batch of the step. From the second on, a pass finds the gradients of the earlier ones."""
    ranks: int = 1
    rank: int = 0
    gpu: Gpu = H100
    phases: Sequence[str | Callable[[Any, "Case"], Any]] = ("step", "score", "sync")
    """What follows the loading: names in `PHASES`, or functions like those."""
    build: Callable[[LearnerSettings], Any] = Learner
    around: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Makes a context for the whole case, such as one that plants a fault."""


@dataclass
class Trace:
    """What a case did, by phase. The first is `load`."""

    phases: dict[str, Phase] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    """The step's metrics. Their values mean nothing, but for counts."""

    @property
    def peak(self):
        """The most bytes that tensors took on the GPU."""
        return max(phase.peak for phase in self.phases.values())


def episodes(tokens, count=1, prompt=1, kept=20):
    """Returns samples that share a prompt, and take about `tokens` positions of a tree. `kept` is 0 without top-k."""
    rng = random.Random(0)
    context = rng.choices(range(256), k=prompt)
    length = (tokens - prompt) // count
    samples = []
    for _ in range(count):
        ids = rng.choices(range(256), k=length)
        sets = [[(token + offset) % 256 for offset in range(kept)] for token in ids] if kept else None
        reply = Reply(ids, [-1.0] * length, [0] * length, sets, "stop")
        samples.append(Sample([[Turn(context, reply)]], advantage=1.0, token_weight=1 / tokens))
    return samples


def trace(case):
    """Runs a case in this process, which is then of use only for further cases."""
    result = Trace()
    gc.collect()
    with ExitStack() as stack:
        has_gloo = case.settings.policy.cpu_offload
        ledger = stack.enter_context(fake_gpu(case.gpu, case.ranks, case.rank, has_gloo))
        stack.enter_context(patch.object(loading, "StoredWeights", _stored_or_blank))
        stack.enter_context(marking_passes(ledger))
        stack.enter_context(case.around())

        @contextmanager
        def phase(name):
            result.phases[name] = ledger.begin_phase()
            yield
            result.phases[name].allocated_after = ledger.allocated
            ledger.begin_phase()

        with phase("load"):
            learner = case.build(case.settings)
        if isinstance(learner, Learner):  # every step but a run's first finds the moments there
            for optimizer in learner.state._optimizers.values():
                optimizer.reset(with_moments=set(optimizer.weights))
        for each in case.phases:
            with phase(getattr(each, "__name__", each)):
                result.metrics |= PHASES.get(each, each)(learner, case) or {}
    return result


def _step(learner, case):
    metrics = learner.step([case.micro_batches], lr=1e-6, wants_to_stop=lambda: False, critic_lr=1e-6)
    return metrics | learner.meter.take(1.0)


def _score(learner, case):
    learner.logprobs(case.micro_batches[0])


def _sync(learner, case):
    """Gathers what a sync sends: the adapter, or else each weight in turn. The transfer's own buffers are not made."""
    if case.settings.lora:
        gathered(learner.optimizer.weights)
        return
    from skyrl_core.learner.checkpoint_form import in_checkpoint_form, stored_groups
    from skyrl_core.weight_sync.weights import RoundedWeights

    model = learner.model
    weights = RoundedWeights(stored_groups(model), lambda group: in_checkpoint_form(model, group), torch.bfloat16)
    with weights.one_pass():
        for announced, (name, tensor) in zip(weights.metadata, weights.iter_full(), strict=True):
            assert tensor.is_cuda, f"{name} would be broadcast from the host"
            assert (name, tensor.dtype, tensor.shape) == (announced.name, announced.dtype, announced.shape)


def _export(learner, case):
    with tempfile.TemporaryDirectory() as folder:
        learner.export(Path(folder), torch.bfloat16)
        write = ModelExport(learner.model, case.settings.lora, torch.bfloat16, _gather).copy_share(0, 1)
        write(Path(folder))


PHASES = {"step": _step, "score": _score, "sync": _sync, "export": _export}


@contextmanager
def marking_passes(ledger):
    """Sets `ledger.in_pass` from the start of each forward pass with a gradient to the end of its backward pass."""

    def opening(forward):
        def run(*arguments, **options):
            ledger.in_pass = torch.is_grad_enabled()
            return forward(*arguments, **options)

        return run

    def closing(backward):
        def run(*arguments, **options):
            backward(*arguments, **options)
            ledger.in_pass = False

        return run

    with (
        patch.object(LogprobModel, "__call__", opening(LogprobModel.__call__)),
        patch.object(AnyTargetModel, "__call__", opening(AnyTargetModel.__call__)),
        patch.object(Critic, "values", opening(Critic.values)),
        patch.object(torch.autograd, "backward", closing(torch.autograd.backward)),
    ):
        yield


def _stored_or_blank(folder: Path):
    """Returns a folder's weights, or where it has only a config, views of a single zero in their shapes."""
    if any(folder.glob("*.safetensors")):
        return StoredWeights(folder)
    model = build_model(read_config(folder))
    zero = torch.zeros((), dtype=torch.bfloat16)
    return {name: zero.expand(weight.shape) for name, weight in model.named_parameters()}
