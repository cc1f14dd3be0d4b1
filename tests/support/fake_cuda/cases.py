"""The learner's families, layouts and features as cases for a fake GPU. A case has several features, to save time."""

import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from skyrl_core.algorithms.losses import LossSettings
from skyrl_core.algorithms.returns import ReturnSettings
from skyrl_core.kept_sets import MAX_LISTED, kept_set
from skyrl_core.learner import flash_check
from skyrl_core.learner.columns import IS_REASONING
from skyrl_core.learner.critic import CriticSettings
from skyrl_core.learner.learner import LearnerSettings
from skyrl_core.learner.logprobs import HeadSettings
from skyrl_core.learner.lora import LoraSettings
from skyrl_core.learner.optimizers import OptimizerSettings
from skyrl_core.learner.packing import Sample
from skyrl_core.learner.reference import ReferenceScorer
from skyrl_core.learner.sharding import ModelSettings
from skyrl_core.mesh import Mesh
from skyrl_core.models.architecture import build_model, read_config
from skyrl_core.tinker.learner.losses import Datum, LossChoice
from skyrl_core.tinker.learner.tenants import AdamStep, SharedLearner
from skyrl_core.trajectory import TeacherTerm, Turn
from tests.support.fake_cuda.driver import A100
from tests.support.fake_cuda.learner import Case, episodes
from tests.support.routing import routed_samples

TREE = episodes(140, count=3, prompt=20)
UNTRUNCATED = episodes(140, count=3, prompt=20, kept=0)
LORA = LoraSettings(8, 16, ("q_proj", "o_proj", "up_proj", "down_proj"))
KL = LossSettings(kl_coefficient=0.01, entropy_coefficient=0.01)
_SMALL_CHUNKS = HeadSettings(chunk_bytes=2**17)
_shared_flash_problem = cache(flash_check._problem)


def case(policy, micro_batches=(TREE,), ranks=2, phases=("step",), options=None, **settings):
    """Returns a case of a model's folder or `ModelSettings`. `options` are further fields of the `Case`."""
    if not isinstance(policy, ModelSettings):
        policy = ModelSettings(str(policy))
    options = {"around": _checking_flash_once} | (options or {})
    return Case(LearnerSettings(policy, "cuda", **settings), micro_batches, ranks, phases=phases, **options)


def _checking_flash_once():
    """The start-up comparison takes longer than a step, so the cases with the same heads share one."""
    return patch.object(flash_check, "_problem", _shared_flash_problem)


def family_cases(folders):
    """Returns a case for each family's folder: a tree on two shards."""
    return {name: case(folder, phases=("step", "sync")) for name, folder in folders.items()}


def layout_cases(dense, moe, hybrid):
    """Returns a case for each way of dividing a model. `hybrid` has a delta net, attention and experts."""

    def divided(folder, ranks, micro_batches=(TREE,), **mesh):
        policy = ModelSettings(str(folder), mesh=Mesh(**mesh))
        return case(policy, micro_batches, ranks, ("step", "sync"), options={"rank": ranks - 1})

    offloaded = ModelSettings(str(dense), cpu_offload=True)
    return {
        "one rank": case(dense, ranks=1, phases=("step", "score", "sync", "export")),
        "shards": case(dense, [TREE] * 2, phases=("step", "score")),
        "idle rank": case(dense, [TREE, []], options={"rank": 1}),
        "hybrid sharding": divided(dense, 4, [TREE] * 2, max_shards=2),
        "context parallel": divided(hybrid, 2, context=2),
        "tensor parallel": divided(dense, 4, tensor=2),
        "expert parallel": divided(moe, 4, [TREE, []], experts=2),
        "cpu_offload": case(offloaded, [TREE] * 2, phases=("step", "sync"), loss=KL, reference=offloaded),
    }


def feature_cases(dense, moe):
    """Returns a case for each thing that a learner can do besides."""
    model = ModelSettings(str(dense))
    taught = [replace(sample, teacher=TeacherTerm("teacher", 1.0)) for sample in UNTRUNCATED]
    branched = Sample([branch for sample in TREE for branch in sample.branches], advantage=1.0, token_weight=0.01)
    routed = routed_samples(build_model(read_config(moe)))
    return {
        "LoRA with KL": case(dense, phases=("step", "sync", "export"), lora=LORA, loss=KL, head=_SMALL_CHUNKS),
        "critic and reference": case(
            dense, critic=CriticSettings(model), reference=model, returns=ReturnSettings(kl_coefficient=0.01)
        ),
        "teacher": case(dense, [taught], teachers={"teacher": model}, forward_batch_size=3),
        "router replay": case(moe, [routed], policy_replays=True),
        "padded rows": case(dense, [TREE, []], form="padded", head=HeadSettings(is_linear=False)),
        "bitmaps": case(dense, [list(map(_with_bitmaps, TREE))], head=_SMALL_CHUNKS),
        "fine-tuning with Muon": case(
            dense,
            [UNTRUNCATED],
            form="packed",
            loss=LossSettings(name="cross_entropy", importance_cap=None),
            optimizer=OptimizerSettings("Muon"),
            gradient_checkpointing=False,
        ),
        "GSPO with reasoning": case(
            dense,
            [list(map(_with_reasoning, TREE))],
            loss=LossSettings(name="gspo", reasoning_weight=0.5),
            marks_reasoning=True,
        ),
        "spread episode": case(dense, [[branched]], loss=LossSettings(name="gspo"), max_tokens=110),
        "separate reference": case(
            dense, phases=[score_apart], options={"build": ReferenceScorer}, reference=model, forward_batch_size=3
        ),
        "tenants": case(dense, phases=[serve_tenants], options={"build": SharedLearner}, lora=LORA),
        "experts on an A100": case(moe, options={"gpu": A100}),
    }


def score_apart(scorer, case):
    samples = case.micro_batches[0]
    assert [len(each) for each in scorer.logprobs(samples)] == [sample.num_targets for sample in samples]


def serve_tenants(learner, case):
    """Trains a tenant of the Tinker server, saves it, and restores it as another."""
    lora = replace(LORA, rank=4)
    datum = Datum(list(range(30)), np.arange(1, 31), {"weights": np.ones(30, np.float32)})
    learner.create("first", lora)
    learner.run("first", [[datum, datum]], LossChoice("cross_entropy", {}), backward=True)
    learner.optimize("first", AdamStep(1e-4, beta1=0.9, beta2=0.95, eps=1e-8, weight_decay=0.0, grad_clip_norm=1.0))
    with tempfile.TemporaryDirectory() as folder:
        learner.save("first", Path(folder), with_optimizer=True)
        learner.restore("second", lora, Path(folder), with_optimizer=True)


def _with_bitmaps(sample):
    ((turn,),) = sample.branches
    kept = [kept_set(range(MAX_LISTED + 1))] * len(turn.reply.token_ids)
    return replace(sample, branches=[[Turn(turn.context_ids, replace(turn.reply, kept=kept))]])


def _with_reasoning(sample):
    return replace(sample, columns={IS_REASONING: torch.ones(sample.num_targets, dtype=torch.bool)})
