"""Turns on the fast paths that prove equal to the plain computation, on the run's own devices and models.

Each path is first compared in isolation, with no collective, so that a failure leaves the ranks in step. If it has
passed on every rank, the sharded models run a trial row with it, and must give their plain logprobs and gradients.
"""

import logging
import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from skyrl_core.errors import RunError
from skyrl_core.learner.agreement import describe
from skyrl_core.learner.compiled import CompiledParts
from skyrl_core.learner.flash_check import flash_problem
from skyrl_core.learner.flash_kernels import BUILT_IN, FlashKernel, is_present, newer_kernels
from skyrl_core.learner.packing import PackedBatch, Sample, pack
from skyrl_core.learner.parallel import ParallelContext
from skyrl_core.learner.sharding import reshard
from skyrl_core.trajectory import Reply, Turn

if TYPE_CHECKING:
    from skyrl_core.learner.learner import LearnerSettings

logger = logging.getLogger(__name__)
# By the device. The compiler tunes a GPU's kernels for the sizes that it sees first.
_TRIAL_TOKENS = {"cuda": 4096, "cpu": 64}
_MAX_SEQUENCE = 1024
_SAMPLED_ELEMENTS = 2**14
# In bfloat16, other rounding sends some tokens to other experts. The comparisons in isolation are the sharp ones.
_TOLERANCES = {"cuda": {"logprobs": 0.05, "gradients": 0.3}, "cpu": {"logprobs": 1e-3, "gradients": 1e-2}}

Models = Mapping[Any, Callable[[PackedBatch], Tensor]]
"""Each sharded model, with the function that gives its `[targets]` logprobs or values."""


@dataclass
class FastPaths:
    """What a learner's models run with. It is the same on all ranks."""

    attention: str | None = None
    """The flash kernel, or None where there is none for these devices or rows."""
    is_compiled: bool = False
    is_selective: bool = False
    notices: list[str] = field(default_factory=list)
    """A sentence for each path that was wanted and dropped."""
    kernel_in_use: ExitStack = field(default_factory=ExitStack, repr=False, compare=False)
    """Closing it gives the process torch's own flash kernel back."""

    def summary(self) -> str:
        """Names the paths that are in use, and is empty if none is."""
        names = [self.attention] if self.attention else []
        if self.is_compiled:
            names.append("compiled layers")
        if self.is_selective:
            names.append("selective checkpointing")
        return ", ".join(names)


def choose_fast_paths(models: Models, settings: "LearnerSettings", parallel: ParallelContext) -> FastPaths:
    """Is a collective. It leaves the weights and the random generators as they are, and leaves no gradient."""
    chooser = _Chooser(models, settings, parallel)
    if settings.form != "padded":
        chooser.choose_attention()
    if settings.compile_layers:
        chooser.try_compiling()
    if settings.selective_checkpointing and settings.form != "padded":
        chooser.try_selective_checkpointing()
    return chooser.paths


class _Trial:
    """The same made-up micro-batch on every rank, and what the plain models make of it. Methods are collectives."""

    def __init__(self, models: Models, settings: "LearnerSettings", parallel: ParallelContext) -> None:
        self._models = models
        self._settings = settings
        self._parallel = parallel
        self._samples = _trial_samples(models, settings, parallel.sp_size)
        self._plain = self._results(self._samples)
        self._was_interrupted = False

    def run_every_shape(self) -> None:
        """Runs the models on each kind of batch that needs compiled graphs of its own."""
        self._results(self._samples)
        if self._settings.form == "padded":
            self._results(self._samples[:1])

    def problem(self) -> str | None:
        """Says how the models' results differ by now, over all ranks, if they do."""
        tolerances = _TOLERANCES[self._settings.device]
        try:
            results = self._results(self._samples)
        except Exception as failure:
            # Other ranks would be waiting in one of this pass's collectives. Older versions of FSDP cannot recover.
            if torch.distributed.get_world_size() > 1 or not hasattr(FSDPModule, "reset_iter_state"):
                raise
            for model in self._models:
                model.reset_iter_state()
            self._was_interrupted = True
            return describe(failure)
        for found, plain in zip(results, self._plain, strict=True):
            for name, expected in plain.items():
                error = math.sqrt(self._parallel.sum((found[name] - expected).square().sum().item()))
                norm = math.sqrt(self._parallel.sum(expected.square().sum().item()))
                if not error <= tolerances[name] * norm:
                    return f"the {name} have a relative error of {error / max(norm, 1e-20):.2g}"
        return None

    def recover(self) -> None:
        """Follows the dropping of a path. If that has interrupted a pass, the models must prove to be plain again."""
        if not self._was_interrupted:
            return
        self._was_interrupted = False
        self._results(self._samples)  # only a backward pass takes away the gradients of gathered weights
        if problem := self.problem():
            raise RuntimeError(f"after an interrupted pass, {problem}")

    def _results(self, samples: list[Sample]) -> list[dict[str, Tensor]]:
        batch = pack(samples, torch.device(self._settings.device), self._settings.form, self._parallel.sp_group)
        results = []
        for model, run in self._models.items():
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            with torch.set_grad_enabled(bool(weights)):
                logprobs = run(batch)
            found = {"logprobs": logprobs.detach().cpu()}
            if weights:
                logprobs.sum().backward()
                found["gradients"] = torch.cat([_take_gradient_sample(weight) for weight in weights])
            reshard(model)
            results.append(found)
        return results


def _take_gradient_sample(weight: Any) -> Tensor:
    """Frees a weight's gradient, and returns some of this rank's elements. A whole copy might not fit."""
    gradient: Any = torch.zeros_like(weight) if weight.grad is None else weight.grad
    weight.grad = None
    elements = gradient.to_local().flatten()
    stride = len(elements) // _SAMPLED_ELEMENTS | 1  # an odd one reaches every column
    return elements[::stride].to("cpu", copy=True)


def _trial_samples(models: Models, settings: "LearnerSettings", sp_size: int) -> list[Sample]:
    """Returns replies to one prompt, which together are no longer than a micro-batch may be."""
    configs = [model.config.get_text_config() for model in models]
    windows = [getattr(config, "max_position_embeddings", None) or _MAX_SEQUENCE for config in configs]
    tokens = _TRIAL_TOKENS[settings.device] * sp_size
    tokens = max(min(tokens, settings.max_tokens or tokens), 8)
    length = min(tokens // 2, _MAX_SEQUENCE, *windows)
    vocabulary = range(min(1000, *(config.vocab_size for config in configs)))  # special tokens mostly come later
    rng = random.Random(0)
    prompt = rng.choices(vocabulary, k=length // 4)
    replies = [rng.choices(vocabulary, k=length - len(prompt)) for _ in range(tokens // length)]
    turns = [Turn(prompt, Reply(ids, [0.0] * len(ids), [0] * len(ids), None, "stop")) for ids in replies]
    return [Sample([[turn]], advantage=1.0, token_weight=1.0) for turn in turns]


class _Chooser:
    """Adds one path after another to `paths`. Each is tried together with those before it."""

    def __init__(self, models: Models, settings: "LearnerSettings", parallel: ParallelContext) -> None:
        self.paths = FastPaths()
        self._models = models
        self._settings = settings
        self._parallel = parallel

    @cached_property
    def _trial(self) -> _Trial:
        """It must first be read while the models are plain."""
        return _Trial(self._models, self._settings, self._parallel)

    def choose_attention(self) -> None:
        """Checks torch's own flash kernel, and then takes the first newer one that passes."""
        device = self._settings.device
        for model in self._models:
            if problem := self._of_any_rank(flash_problem(model, device)):
                self._notify(f"Attention runs one segment at a time, since the flash kernel fails here: {problem}")
                for module in model.modules():
                    module.avoids_flash = True
        if self.paths.notices:
            return
        if device == "cuda" and torch.cuda.get_device_capability()[0] >= 8:
            self.paths.attention = BUILT_IN
        wanted = self._settings.attention_kernel
        kernels = [each for each in newer_kernels(wanted) if not self._parallel.max(int(not is_present(each, device)))]
        if not kernels and wanted not in ("auto", BUILT_IN):
            self._notify(f"Attention does not use {wanted}, which is not installed or not made for this device")
        for kernel in kernels:
            if self._try_kernel(kernel):
                return

    def _try_kernel(self, kernel: FlashKernel) -> bool:
        with self._trying(f"trainer.attention_kernel={BUILT_IN}") as trial:
            try:
                self.paths.kernel_in_use.enter_context(kernel.in_use())
            except Exception as failure:  # an import of compiled code can fail in any way
                own: str | None = describe(failure)
            else:
                own = self._flash_problem(list(self._models), selective=False)
            if problem := self._of_any_rank(own) or trial.problem():
                self.paths.kernel_in_use.close()
                self._notify(f"Attention does not use {kernel.name} from {kernel.module}, which fails here: {problem}")
                return False
        self.paths.attention = kernel.name
        return True

    def try_compiling(self) -> None:
        """Compiles the layers' parts, and keeps them if all of them pass."""
        gpus = [torch.cuda.current_device()] if self._settings.device == "cuda" else []
        with self._trying("trainer.compile_layers=false") as trial:
            parts = CompiledParts(list(self._models))
            with torch.random.fork_rng(gpus), parts.proving():  # the compiler times its kernels on random inputs
                trial.run_every_shape()
            if problem := self._of_any_rank(parts.problem) or trial.problem():
                parts.remove()
                self._notify(f"The layers are not compiled, since that fails here: {problem}")
        self.paths.is_compiled = not problem

    def try_selective_checkpointing(self) -> None:
        """Makes the checkpoints keep attention's output, in the models that have checkpoints."""
        models = [model for model in self._models if model.checkpointing]
        if not models:
            return
        with_flash = [model for model in models if not getattr(model, "avoids_flash", False)]
        with self._trying("trainer.selective_checkpointing=false") as trial:
            for model in models:
                model.checkpointing.is_selective = True
            if problem := self._of_any_rank(self._flash_problem(with_flash, selective=True)) or trial.problem():
                for model in models:
                    model.checkpointing.is_selective = False
                self._notify(f"Checkpointing runs attention again, since keeping its output fails here: {problem}")
        self.paths.is_selective = not problem

    @contextmanager
    def _trying(self, off_switch: str) -> Iterator[_Trial]:
        """Surrounds the trial of one path. An error after which the ranks cannot go on names `off_switch`."""
        trial = self._trial
        # A kernel that hangs or ends the process leaves only this line.
        logger.info("Trying a fast path, which %s turns off", off_switch)
        try:
            yield trial
            trial.recover()
            if self._settings.device == "cuda":
                torch.cuda.synchronize()  # a kernel's illegal access spoils the process, even if its path is dropped
        except Exception as failure:
            cause = describe(failure)
            raise RunError(f"A fast path has failed, and cannot be dropped ({cause}). Set {off_switch}") from failure

    def _flash_problem(self, models: list[Any], *, selective: bool) -> str | None:
        problems = (flash_problem(model, self._settings.device, selective=selective) for model in models)
        return next(filter(None, problems), None)

    def _of_any_rank(self, problem: str | None) -> str | None:
        """Returns this rank's problem, or else says which other rank has one, if any has."""
        rank = self._parallel.max(torch.distributed.get_rank() if problem else -1)
        return problem or (f"see the log of rank {rank}" if rank >= 0 else None)

    def _notify(self, notice: str) -> None:
        logger.warning("%s", notice)
        self.paths.notices.append(notice)
