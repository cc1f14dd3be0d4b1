"""What one group of four ranks does for the tests of the mesh. The cases share it, since starting ranks is slow."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import combinations, count
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from skyrl_core.learner import compiled, export
from skyrl_core.learner.critic import CriticSettings
from skyrl_core.learner.learner import Learner, LearnerSettings, StepAbandonedError
from skyrl_core.learner.lora import LoraSettings
from skyrl_core.learner.optimizers import OptimizerSettings
from skyrl_core.learner.packing import Sample
from skyrl_core.learner.sharding import ModelSettings
from skyrl_core.mesh import Mesh
from tests.support.families import save_tiny_family
from tests.support.family_gradients import POLICY_LOSS, SAMPLES, SCORE
from tests.support.gradients import _full, _move_adapter, _state
from tests.support.jobs import wait_until
from tests.support.routing import routed_samples

RANKS = 4
PAIRS = list(combinations(["replicas", "shards", "context", "tensor", "experts"], 2))
SPLIT = Mesh(tensor=2, experts=2)
"""Both kinds of split weights, each sharded again."""
OTHER_LAYOUTS = {"shards": Mesh(), "four experts": Mesh(experts=4), "replicas": Mesh(max_shards=2, tensor=2)}
LORA = LoraSettings(4, 8, ("q_proj", "k_proj", "o_proj", "up_proj", "down_proj", "out_proj"))
KL = 0.3
BRANCHED = Sample([branch for sample in SAMPLES for branch in sample.branches], advantage=1.0, token_weight=0.01)
SPREAD_LOSS = replace(POLICY_LOSS, name="gspo", clip_reference="sampler")
DESCENT = OptimizerSettings("SGD", weight_decay=0, max_grad_norm=0.1)


def mesh_of(pair):
    """Gives each of two kinds of parallelism the size 2, and counts ranks as the config does."""
    sizes = {kind: 2 for kind in pair if kind not in ("replicas", "shards")}
    return Mesh(max_shards=2 if "replicas" in pair else None, **sizes)


def save_with_idle_experts(folder, family, seed=0):
    """Of eight experts, the first layer never picks the last four, and so some rank's, nor the second the last one.

    Their logits are 0, while two others are each other's negatives twice over, so that two are always above 0.
    """
    save_tiny_family(folder, family, seed, num_experts=8)
    weights = load_file(folder / "model.safetensors")
    for layer, first_idle in enumerate([4, 7]):
        router = weights[f"model.layers.{layer}.mlp.gate.weight"]
        router[2:4] = -router[:2]
        router[first_idle:] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def _learner(folder, mesh, grouped_experts=True, **changes):
    policy = ModelSettings(str(folder), mesh=mesh, grouped_experts=grouped_experts)
    return Learner(LearnerSettings(policy, **{"loss": POLICY_LOSS, "optimizer": DESCENT} | changes))


def _micro_batches(mesh, samples=SAMPLES):
    """Two passes, in the second of which the last ranks are idle. Where all ranks share one row, all are idle in it."""
    rows = RANKS // mesh.ranks_per_row
    row = dist.get_rank() // mesh.ranks_per_row
    if rows == 1:
        return [samples, []]
    first, second = samples[:4], samples[4:]
    return [first[row::rows], second[row :: rows - 1] if row < rows - 1 else []]


def _gradient_and_step(learner):
    """Returns the gradient and its norm, and how far a step of plain descent on rank 0 is from the clipped one."""
    learner.forward_backward(_micro_batches(learner._settings.policy.mesh))
    gradient = _full(learner, "grad")
    weights = learner.optimizer.weights
    before = {name: (each.to_local().detach().clone(), each.grad.to_local().clone()) for name, each in weights.items()}
    norm = learner.optimizer.step(lr=1.0).grad_norm
    scale = DESCENT.max_grad_norm / norm
    errors = [weights[name].to_local().detach() - (start - scale * slope) for name, (start, slope) in before.items()]
    dist.destroy_process_group(learner.state._group)  # an idle group of gloo keeps polling
    return {
        "gradient": gradient,
        "norm": norm,
        "step_error": max(error.norm().item() for error in errors) / DESCENT.max_grad_norm,
        "local": {name: weight.to_local().shape for name, weight in weights.items()},
    }


def _with_replicas(folder):
    """Counts the all-reduces of gradients in one pass and in three. Then it abandons a step, and takes a gradient."""
    mesh = Mesh(max_shards=2, experts=2)
    learner = _learner(folder, mesh, grouped_experts=False)
    all_reduces = []
    for passes in (1, 3):
        with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            learner.forward_backward([[sample] for sample in SAMPLES[-passes:]])
        all_reduces.append(sum(call.args[0].dtype == torch.float32 for call in spy.call_args_list))
    calls = count()
    with pytest.raises(StepAbandonedError):
        learner.step([_micro_batches(mesh)], 1.0, lambda: next(calls) == 1)
    return _gradient_and_step(learner) | {"all-reduces": all_reduces}


def _with_one_ranks_compiler_failing(folder):
    """On the other ranks, the plain parts stand in for compiled ones."""
    with patch.object(compiled, "_compile", lambda function: None if dist.get_rank() == 2 else function):
        learner = _learner(folder, SPLIT, compile_layers=True, selective_checkpointing=True)
    paths = [None] * RANKS
    dist.all_gather_object(paths, (learner.fast_paths.summary(), *learner.fast_paths.notices))
    return _gradient_and_step(learner) | {"paths": paths}


def _with_reference_and_critic(folder, reference):
    learner = _learner(
        folder,
        SPLIT,
        loss=replace(POLICY_LOSS, kl_coefficient=KL),
        reference=ModelSettings(str(reference), mesh=replace(SPLIT, experts=4)),
        critic=CriticSettings(ModelSettings(str(folder), mesh=SPLIT), value_clip=None),
    )
    score = learner._critic.model.score.weight
    if dist.get_rank() == 0:  # which has the head's one row
        score.to_local().detach().copy_(SCORE)
    (batch,), _ = learner.precompute([_micro_batches(SPLIT, [replace(each, kl_weight=0.01) for each in SAMPLES])])
    learner.forward_backward(batch)
    ones = [[replace(each, returns=torch.ones(each.num_targets)) for each in samples] for samples in batch]
    learner.critic_forward_backward(ones)
    return _full(learner, "grad")


def _with_adapter(folder, output):
    learner = _learner(folder, SPLIT, lora=LORA)
    _move_adapter(learner)
    learner.export(output / "merged")
    learner.export(output / "adapter", adapter_only=True)
    learner.forward_backward(_micro_batches(SPLIT))
    return _full(learner, "grad")


def _spread(folder):
    """One row has an episode of six branches, which takes several passes, and the other nothing. The loss is GSPO."""
    mesh = Mesh(context=2, experts=2)
    learner = _learner(folder, mesh, loss=SPREAD_LOSS, max_tokens=110, max_forward_tokens=110)
    learner.forward_backward([[BRANCHED] if dist.get_rank() < 2 else []])
    return _full(learner, "grad")


def _replayed(folder, mesh):
    learner = _learner(folder, mesh, policy_replays=True)
    learner.forward_backward(_micro_batches(mesh, routed_samples(learner.model)))
    return _full(learner, "grad")


def _saved_and_loaded(folder, output):
    """Saves after a step of Muon and AdamW, and returns the state there, and after loading under other layouts."""
    muon = OptimizerSettings("Muon")
    learner = _learner(folder, SPLIT, optimizer=muon)
    learner.step([_micro_batches(SPLIT)], lr=1e-3)
    learner.state.save(output / "state")
    with pytest.raises(OSError) if dist.get_rank() == 0 else nullcontext():  # which must leave the ranks in step
        learner.export(output / "store/below a file")
    (output / "behind").mkdir(exist_ok=True)
    done = output / f"done by {dist.get_rank()}"
    with patch.object(export, "EXPORT_FILE_BYTES", 50_000):
        learner.export(output / "export")
        export.BackgroundExport(learner.model, None, output / "behind", torch.float32, done)
    wait_until(done.exists, 60)
    wait_until((output / f"state/rank_{dist.get_rank()}.json").exists, 60)
    dist.barrier()
    states = {"saved": _state(learner)}
    for name, mesh in OTHER_LAYOUTS.items():
        successor = _learner(folder, mesh, optimizer=muon)
        successor.state.load(output / "state")
        states[name] = _state(successor)
    return states


def _group_timeouts(folder):
    learner = _learner(folder, Mesh(max_shards=2), timeout_sec=4321)
    mesh = next(learner.model.parameters()).device_mesh
    dist.barrier()  # a slower rank may still be connecting to the group
    dist.destroy_process_group(learner.state._group)
    return [group._get_backend(torch.device("cpu")).options._timeout.total_seconds() for group in mesh.get_all_groups()]


def run_cases(rank, output, models, families):
    """`models` has the folders of `dense`, `moe`, `hybrid` and `reference`, and `families` further ones by name."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(output / "store"), RANKS), rank=rank, world_size=RANKS)
    # This comes first, since DTensor's caches would hand it an earlier learner's mesh of the same shape.
    results = {"timeouts": _group_timeouts(models["dense"])}
    for kind in ("dense", "moe", "hybrid"):
        for pair in PAIRS:
            results[kind, pair] = _gradient_and_step(_learner(models[kind], mesh_of(pair)))
    for name, folder in families.items():
        results[name] = _gradient_and_step(_learner(folder, SPLIT))
    results["one by one"] = _gradient_and_step(_learner(models["moe"], Mesh(experts=4), grouped_experts=False))
    results["replicas"] = _with_replicas(models["moe"])
    results["fast paths"] = _with_one_ranks_compiler_failing(models["hybrid"])
    results["reference and critic"] = _with_reference_and_critic(models["hybrid"], models["reference"])
    results["spread"] = _spread(models["hybrid"])
    results["replayed"] = [_replayed(models["hybrid"], mesh) for mesh in (SPLIT, Mesh(context=2, experts=2))]
    results["adapter"] = _with_adapter(models["hybrid"], output)
    results["states"] = _saved_and_loaded(models["hybrid"], output)
    if rank == 0:
        torch.save(results, output / "results")
    dist.destroy_process_group()
