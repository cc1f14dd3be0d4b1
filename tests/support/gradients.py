"""A batch that is awkward on purpose, and the learner's results on it, from real FSDP2 ranks."""

import random
from dataclasses import replace

import torch
import torch.distributed as dist

from skyrl_core.algorithms.losses import LossSettings
from skyrl_core.learner.learner import Learner, LearnerSettings
from skyrl_core.learner.packing import Sample
from skyrl_core.trajectory import Episode, Reply, Turn

TEMPERATURE, WINDOW, VOCABULARY = 0.7, 128, 300
OPTIMIZER = {"lr": 1e-2, "betas": (0.8, 0.95), "weight_decay": 0.1, "max_grad_norm": 0.3}
LOSSES = {
    "learner": LossSettings(0.2, 0.05, "learner", 2.0),
    "uncorrected": LossSettings(0.2, 0.05, "learner", None),
    "sampler": LossSettings(0.2, 0.05, "sampler", 2.0),
}


def awkward_groups(with_kept_sets):
    """Uneven lengths, several turns and branches, every treatment, and groups that give no advantage."""
    rng = random.Random(0)

    def turn():
        ids = rng.choices(range(VOCABULARY), k=rng.randint(1, 9))
        kept = [list({token, *rng.sample(range(VOCABULARY), rng.randint(0, 5))}) for token in ids]
        logprobs = [-rng.uniform(0, 3 if with_kept_sets else 9) for _ in ids]
        reply = Reply(ids, logprobs, [0] * len(ids), kept if with_kept_sets else None, "stop")
        return Turn(rng.choices(range(VOCABULARY), k=rng.randint(1, 12)), reply)

    def episode(reward):
        branches = [[turn() for _ in range(rng.randint(1, 3))] for _ in range(rng.choice([1, 1, 3]))]
        if reward == "silent":  # verified, though it never sampled a token
            return Episode([], 1.0)
        if reward in ("mask", "zero"):
            return Episode(branches, None if reward == "mask" else 0.0, reward, "SomeError")
        return Episode(branches, reward)

    rewards = [[1, 0, 0.25, "mask", "zero"], [0, 1, "silent", 0, 1], [1, 1, 1, 1, 1], [1, 0, 0, "mask", "mask"]]
    return [[episode(reward) for reward in group] for group in rewards]


def _full(learner, attribute):
    return {n: getattr(p, attribute).full_tensor().detach().cpu().clone() for n, p in learner.model.named_parameters()}


def run_rank(rank, ranks, folder, model_dir, device, cases):
    """A case is (settings that differ, each rank's micro-batches, optimiser steps). 0 steps give gradients."""
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=store, rank=rank, world_size=ranks)
    base = LearnerSettings(
        str(model_dir), device, TEMPERATURE, LOSSES["learner"], gradient_checkpointing=False, **OPTIMIZER
    )
    results = {}
    for name, (changes, plans, steps) in cases.items():
        learner = Learner(replace(base, **changes))
        learner.logprobs(next((batch for batch in plans[0] if batch), []))  # must leave no trace
        if steps:
            metrics = [learner.step(plans[rank]) for _ in range(steps)]
            results[name] = (metrics, _full(learner, "data"))
        else:
            results[name] = (learner.accumulate(plans[rank]), _full(learner, "grad"))
    if rank == 0:
        torch.save(results, folder / "results")
    dist.destroy_process_group()


def run_ranks(folder, ranks, model_dir, cases, device="cpu"):
    torch.multiprocessing.spawn(run_rank, (ranks, folder, model_dir, device, cases), ranks)
    return torch.load(folder / "results")


def as_samples(groups, plans):
    """Does what a rank does with the driver's plan, with a group's index in place of its file."""
    return [
        [[Sample(groups[int(e.path)][e.index].branches, e.advantage, e.token_weight) for e in batch] for batch in plan]
        for plan in plans
    ]
