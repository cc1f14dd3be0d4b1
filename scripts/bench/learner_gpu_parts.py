"""What `learner_gpu` measures. Each function is one part, and runs in its worker process."""

import gc
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3Config

from scripts.bench.parts import Verdict
from skyrl_core.learner.flash_kernels import is_present, newer_kernels
from skyrl_core.learner.learner import Learner
from skyrl_core.learner.packing import Sample
from skyrl_core.memory.rank import HeldModel, RankSetup, rank_memory
from skyrl_core.memory.shape import shape_of
from skyrl_core.trajectory import Reply, Turn
from tests.support import family_gradients
from tests.support.families import FAMILIES, save_tiny_family
from tests.support.models import save_tiny_model

DENSE_FAMILIES = ("llama", "qwen2", "qwen3")
ALL_FAMILIES = (*DENSE_FAMILIES, *FAMILIES)
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers", "tie_word_embeddings")
SHAPES = {"0.6B": (1024, 3072, 16, 28, True), "8B": (4096, 12288, 32, 36, False), "toy": (64, 128, 8, 2, True)}
# What prime-rl publishes for the 0.6B shape at 16k tokens on one H100, with every layer recomputed.
PEER_TOKENS_PER_SEC = 11_900
_BAR = 1.5
_MEMORY_TOLERANCE = 0.1
_MICRO_BATCHES = 2


@dataclass(frozen=True)
class Bench:
    """The command's options, and its temporary folder."""

    folder: Path
    device: str
    shape: str
    layers: int | None
    tokens: int

    @property
    def config(self) -> Qwen3Config:
        """The timed model's config."""
        sizes: dict[str, Any] = dict(zip(_SIZES, SHAPES[self.shape], strict=True))
        sizes["num_hidden_layers"] = self.layers or sizes["num_hidden_layers"]
        vocabulary = 1000 if self.shape == "toy" else 151_936
        return Qwen3Config(vocab_size=vocabulary, num_key_value_heads=8, head_dim=128, **sizes)

    @property
    def is_like_peers(self) -> bool:
        """Whether the model, the row and the GPU are those of the published figure."""
        sizes_match = (self.device, self.shape, self.layers, self.tokens) == ("cuda", "0.6B", None, 16384)
        return sizes_match and "H100" in torch.cuda.get_device_name()


def _quieten_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def prepare(bench: Bench) -> Verdict:
    """Names the device and the libraries, and writes the timed model with random weights."""
    if bench.device == "cuda" and not torch.cuda.is_available():
        return Verdict(passed=False, text="there is no CUDA GPU; try --device cpu --shape toy --tokens 128")
    _quieten_transformers()
    torch.manual_seed(0)
    with torch.device(bench.device):
        AutoModelForCausalLM.from_config(bench.config, dtype=torch.bfloat16).save_pretrained(bench.folder / "timed")
    name = torch.cuda.get_device_name() if bench.device == "cuda" else "CPU"
    return Verdict(passed=True, text=f"{name}, torch {torch.__version__}, transformers {transformers.__version__}")


@contextmanager
def _learner(bench: Bench, folder: Path, **changes: Any) -> Iterator[Learner]:
    _quieten_transformers()
    if not dist.is_initialized():
        backend = "nccl" if bench.device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    gc.collect()  # the last learner is in reference cycles
    learner = family_gradients.new_learner(folder, bench.device, max_tokens=max(bench.tokens, 512), **changes)
    with learner.fast_paths.kernel_in_use:
        yield learner


def _episodes(prompt_tokens: int, reply_tokens: int, count: int) -> list[Sample]:
    """Returns replies to one prompt. They have no kept sets, so the head projects onto the whole vocabulary."""
    rng = random.Random(0)
    prompt = rng.choices(range(1000), k=prompt_tokens)
    replies = [rng.choices(range(1000), k=reply_tokens) for _ in range(count)]
    turns = [Turn(prompt, Reply(ids, [0.0] * len(ids), [0] * len(ids), None, "stop")) for ids in replies]
    return [Sample([[turn]], advantage=1.0, token_weight=1 / reply_tokens / count) for turn in turns]


def family_equality(bench: Bench, family: str, changes: dict[str, Any]) -> Verdict:
    """Compares a family's tiny model on a tree with transformers' plain one in float64, on the CPU."""
    _quieten_transformers()
    save = save_tiny_model if family in DENSE_FAMILIES else save_tiny_family
    folder = save(bench.folder / family, family)
    # In bfloat16 some tokens go to other experts, and these models' weights are large.
    limit = 0.25 if bench.device == "cuda" else 1e-4
    return _equality(bench, folder, family_gradients.plain_model(folder), family_gradients.SAMPLES, limit, changes)


def shape_equality(bench: Bench, changes: dict[str, Any]) -> Verdict:
    """Compares the timed model with transformers' plain one in float32."""
    _quieten_transformers()
    folder = bench.folder / "timed"
    plain: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    limit = 0.05 if bench.device == "cuda" else 1e-4
    samples = _episodes(200, 50, 4) if bench.device == "cuda" else _episodes(20, 10, 4)
    return _equality(bench, folder, plain.to(bench.device), samples, limit, changes)


def _equality(
    bench: Bench, folder: Path, plain: Any, samples: list[Sample], limit: float, changes: dict[str, Any]
) -> Verdict:
    expected = torch.cat([_plain_backward(plain, sample) for sample in samples])
    gradient = {name: weight.grad for name, weight in plain.cpu().named_parameters() if weight.grad is not None}
    with _learner(bench, folder, **changes) as learner:
        logprob_error = (torch.tensor(learner.logprobs(samples)) - expected).norm() / expected.norm()
        learner.forward_backward([samples])
    weights: dict[str, Any] = learner.optimizer.weights
    errors = [(weights[name].grad.full_tensor().cpu() - each).norm() for name, each in gradient.items()]
    gradient_error = torch.stack(errors).norm() / torch.stack([each.norm() for each in gradient.values()]).norm()
    text = f"relative error {logprob_error:.1e} in logprobs, {gradient_error:.1e} in the gradient"
    return _with_notices(learner, bool(logprob_error < min(limit, 0.05) and gradient_error < limit), text)


def _plain_backward(model: Any, sample: Sample) -> Tensor:
    """Adds one sample's gradient to the model's, and returns its logprobs."""
    ids = family_gradients.ids_of(sample).to(model.device)
    count = sample.num_targets
    logits = model(input_ids=ids, use_cache=False).logits[0, -count - 1 : -1]
    logprobs = logits.log_softmax(-1).gather(1, ids[0, -count:, None])[:, 0]
    (-sample.token_weight * logprobs.sum()).backward()
    return logprobs.detach().cpu()


def speed(bench: Bench, changes: dict[str, Any], *, has_bar: bool = False, shares_prompt: bool = False) -> Verdict:
    """Times three steps after one to warm up, and compares their peak of memory with the prediction."""
    kernel = changes.get("attention_kernel")
    if kernel in ("flash4", "flash3") and not any(is_present(each, bench.device) for each in newer_kernels(kernel)):
        return Verdict(passed=True, text="not installed, or not made for this device")
    samples = _episodes(bench.tokens // 2, bench.tokens // 16, 8) if shares_prompt else _episodes(1, bench.tokens, 1)
    with _learner(bench, bench.folder / "timed", **changes) as learner:
        for steps in (1, 3):
            began = time.monotonic()
            for _ in range(steps):
                learner.step([[samples] * _MICRO_BATCHES], lr=1e-6)
            if bench.device == "cuda":
                torch.cuda.synchronize()
            metrics = learner.meter.take(time.monotonic() - began)

    rate = metrics["learner/tokens_per_sec"]
    passed = True
    text = f"{rate:.0f} tokens/s, MFU {metrics['learner/mfu']:.2f}"
    if bench.is_like_peers and not shares_prompt:
        text += f", {rate / PEER_TOKENS_PER_SEC:.2f} times prime-rl's"
        if has_bar:
            text += f" (the bar is {_BAR})"
            passed = rate >= _BAR * PEER_TOKENS_PER_SEC
    if not shares_prompt:
        memory = _memory(bench, learner, metrics.get("learner/gpu_peak_allocated_gib"))
        passed = passed and memory.passed
        text += f"; {memory.text}"
    return _with_notices(learner, passed, text)


def _memory(bench: Bench, learner: Learner, measured: float | None) -> Verdict:
    """The prediction is for plain layers, so compiled ones may take less."""
    policy = HeldModel(shape_of(bench.config.to_dict()))
    checkpointing: Any = "selective" if learner.fast_paths.is_selective else "full"
    setup = RankSetup(policy=policy, ranks=1, checkpointing=checkpointing, kept_tokens=None)
    predicted = rank_memory(setup, tokens=bench.tokens).peak / 2**30
    if measured is None:
        return Verdict(passed=True, text=f"a GPU's peak is predicted at {predicted:.2f} GiB")
    excess = measured / predicted - 1
    passed = (excess if learner.fast_paths.is_compiled else abs(excess)) <= _MEMORY_TOLERANCE
    return Verdict(passed, f"peak {measured:.2f} GiB, {excess:+.0%} from the predicted {predicted:.2f}")


def _with_notices(learner: Learner, passed: bool, text: str) -> Verdict:
    """Adds the paths that really ran. A part fails if one was dropped, since it has then not shown what it should."""
    paths = learner.fast_paths
    lines = [f"{text} [{paths.summary() or 'plain'}]", *paths.notices]
    return Verdict(passed and not paths.notices, "\n    ".join(lines))
