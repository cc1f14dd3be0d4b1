"""The fast paths give the plain gradient, and one that is wrong or fails is dropped at start-up."""

from collections import Counter
from contextlib import contextmanager
from functools import cache

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from skyrl_core.errors import RunError
from skyrl_core.learner import attention, checkpointing, compiled, fast_paths
from skyrl_core.learner.flash_kernels import FlashKernel, is_present
from skyrl_core.learner.lora import LoraSettings, adapter_off
from tests.support.family_gradients import SAMPLES, learner_gradient, new_learner, plain_gradient, plain_model
from tests.support.fast_paths import flash_as_documented, traced_only
from tests.support.gradients import _full, _move_adapter
from tests.support.reference import relative_error

pytestmark = pytest.mark.usefixtures("one_rank")


@pytest.fixture
def graphs(monkeypatch):
    """Counts the graphs that are made and their runs. They are traced as for a GPU, but no code is generated."""
    counts = Counter()
    torch.compiler.reset()
    monkeypatch.setattr(compiled, "_compile", cache(lambda function: traced_only(function, counts)))
    yield counts
    torch.compiler.reset()


@pytest.fixture(scope="module")
def folder(tiny_family):
    return tiny_family("mixtral")


def assert_plain_gradient(learner, folder):
    assert relative_error(learner_gradient(learner), plain_gradient(plain_model(folder))) < 1e-4


class AttentionCalls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        return func(*args, **(kwargs or {}))


def test_selective_checkpointing_runs_attention_only_once(folder):
    calls = {}
    for name, changes in {
        "none": {"gradient_checkpointing": False},
        "full": {},
        "selective": {"selective_checkpointing": True},
    }.items():
        learner = new_learner(folder, **changes)
        with AttentionCalls() as seen:
            learner.forward_backward([SAMPLES])
        calls[name] = seen.count
    assert calls["full"] == 2 * calls["selective"] == 2 * calls["none"] > 0
    assert relative_error(_full(learner, "grad"), plain_gradient(plain_model(folder))) < 1e-4


def test_compiled_layers_serve_any_row_with_the_graphs_of_start_up(graphs, folder):
    plain = new_learner(folder)
    random_state = torch.get_rng_state()
    new_learner(folder)
    after_plain_start = torch.get_rng_state()
    torch.set_rng_state(random_state)
    learner = new_learner(folder, compile_layers=True, selective_checkpointing=True)
    assert learner.fast_paths.summary() == "compiled layers, selective checkpointing"
    assert torch.equal(torch.get_rng_state(), after_plain_start)
    assert all(weight.grad is None for weight in learner.model.parameters())
    assert list(learner.model.state_dict()) == list(plain.model.state_dict())
    torch.testing.assert_close(_full(learner, "data"), _full(plain, "data"), rtol=0, atol=0)

    made = graphs["made"]
    runs = []
    for samples in (SAMPLES[:5], SAMPLES[5:], []):
        before = graphs["runs"]
        learner.forward_backward([samples])
        runs.append(graphs["runs"] - before)
    # Each of two layers runs two norms, RoPE and the experts' gate, twice. A lone token fits only the gate's graph.
    assert runs == [16, 16, 4]
    assert graphs["made"] == made
    assert relative_error(_full(learner, "grad"), plain_gradient(plain_model(folder))) < 1e-4


def test_a_compiled_mlp_follows_its_adapters_scale(monkeypatch, graphs, tiny_llama):
    monkeypatch.setattr(compiled, "_compile", cache(lambda function: traced_only(function, graphs, "eager")))
    expected = new_learner(tiny_llama).logprobs(SAMPLES)
    learner = new_learner(tiny_llama, compile_layers=True, lora=LoraSettings(4, 8, ("up_proj",)))
    assert learner.fast_paths.is_compiled
    _move_adapter(learner)
    before = graphs["runs"]
    assert learner.logprobs(SAMPLES) != pytest.approx(expected, abs=1e-3)
    assert graphs["runs"] - before == 8  # each layer's two norms, RoPE and MLP
    with adapter_off(learner.model):
        assert learner.logprobs(SAMPLES) == pytest.approx(expected, abs=1e-4)


def with_steeper_gradient(tensor):
    return tensor + (tensor - tensor.detach())


def failing_in_backward(tensor):
    if tensor.requires_grad:
        tensor.register_hook(lambda _: 1 / 0)
    return tensor


def spoilt(function, spoil):
    def run(*args, **kwargs):
        found = function(*args, **kwargs)
        return tuple(map(spoil, found)) if isinstance(found, tuple) else spoil(found)

    return run


FAULTS = {
    "wrong values": (lambda tensor: 1.2 * tensor, "its relative error"),
    "wrong gradient": (with_steeper_gradient, "its relative error"),
    "slightly wrong": (lambda tensor: 1.02 * tensor, "the logprobs have a relative error"),
    "fails": (lambda _: 1 / 0, "ZeroDivisionError"),
    "fails in backward": (failing_in_backward, "ZeroDivisionError"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_compiled_code_is_dropped(monkeypatch, folder, fault):
    spoil, problem = FAULTS[fault]
    monkeypatch.setattr(compiled, "_compile", lambda function: spoilt(function, spoil))
    learner = new_learner(folder, compile_layers=True, selective_checkpointing=True)
    (notice,) = learner.fast_paths.notices
    assert "not compiled" in notice and problem in notice
    assert learner.fast_paths.summary() == "selective checkpointing"
    assert_plain_gradient(learner, folder)


@pytest.mark.parametrize("fault", ["wrong gradient", "fails in backward", "import"])
def test_a_faulty_flash_kernel_gives_way_to_the_next(monkeypatch, folder, fault):
    @contextmanager
    def in_use(kernel):
        if kernel.version == 4 and fault == "import":
            raise ImportError("no cutlass")
        with monkeypatch.context() as patch:
            if kernel.version == 4:
                patch.setattr(attention, "varlen_attn", spoilt(flash_as_documented, FAULTS[fault][0]))
            yield

    monkeypatch.setattr(attention, "varlen_attn", flash_as_documented)
    monkeypatch.setattr(attention, "has_flash_kernel", lambda *_: True)
    monkeypatch.setattr(fast_paths, "is_present", lambda kernel, _: "vllm" not in kernel.module)
    monkeypatch.setattr(FlashKernel, "in_use", in_use)
    learner = new_learner(folder, attention_kernel="auto")
    (notice,) = learner.fast_paths.notices
    assert "does not use flash4" in notice
    assert learner.fast_paths.attention == "flash3"
    assert_plain_gradient(learner, folder)
    learner.fast_paths.kernel_in_use.close()


def test_checkpoints_that_keep_the_wrong_output_become_plain_ones(monkeypatch, folder):
    monkeypatch.setattr(checkpointing, "_detached", lambda outputs: tuple(1.2 * each for each in outputs))
    learner = new_learner(folder, selective_checkpointing=True)
    (notice,) = learner.fast_paths.notices
    assert "runs attention again" in notice
    assert_plain_gradient(learner, folder)


@pytest.mark.parametrize("fault", ["fails", "fails in backward"])
def test_one_rank_drops_a_path_that_fails_only_in_the_whole_model(monkeypatch, folder, fault):
    def checkpointed(work, hidden, *others, selective):
        # The backward pass fails only once the layer's weights have their gradients.
        return plain(work, FAULTS[fault][0](hidden.clone()) if selective else hidden, *others, selective=selective)

    plain = checkpointing.checkpointed
    monkeypatch.setattr(checkpointing, "checkpointed", checkpointed)
    learner = new_learner(folder, selective_checkpointing=True)
    (notice,) = learner.fast_paths.notices
    assert "runs attention again" in notice and "ZeroDivisionError" in notice
    assert_plain_gradient(learner, folder)


def test_among_several_ranks_such_a_failure_names_the_paths_setting(monkeypatch, folder):
    def checkpointed(work, *args, selective):
        if selective:
            monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
            raise ZeroDivisionError
        return work(*args)

    monkeypatch.setattr(checkpointing, "checkpointed", checkpointed)
    with pytest.raises(RunError, match=r"ZeroDivisionError.*Set trainer\.selective_checkpointing=false"):
        new_learner(folder, selective_checkpointing=True)
    monkeypatch.undo()


def test_a_missing_kernel_is_noticed_only_if_it_was_named(folder):
    assert not new_learner(folder, attention_kernel="auto").fast_paths.notices
    assert "not installed" in new_learner(folder, attention_kernel="flash3").fast_paths.notices[0]


@pytest.mark.parametrize(("major", "expected"), [(8, False), (9, True)])
def test_vllms_flash4_is_found_for_the_gpus_that_it_serves(monkeypatch, major, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    present = [kernel.module for kernel in fast_paths.newer_kernels("auto") if is_present(kernel, "cuda")]
    assert present == ["vllm.vllm_flash_attn.cute.interface"] * expected
