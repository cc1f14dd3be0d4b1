"""The roles that a job needs: a learner, engines, rollout workers, and models that score their episodes.

The layout, the fleet and the cluster's size follow from these, so a job that needs less simply leaves a role out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from skyrl_core.config.distillation import teachers_of
from skyrl_core.config.schema import Config
from skyrl_core.config.teacher import Teacher


@dataclass(frozen=True)
class LearnerRole:
    """The ranks that train the policy, and the other models that they hold beside it."""

    nodes: int
    ranks_per_node: int
    uses_reference: bool = False
    holds_reference: bool = False
    """The reference is a model of its own, and not the policy without its adapter."""
    has_critic: bool = False
    gradient_copies: int = 1
    """A replay holds the whole batch's gradient beside that of a part."""


@dataclass(frozen=True)
class EngineRole:
    """The vLLM engines that sample from the policy."""

    count: int
    size: int
    """An engine's tensor-parallel processes."""
    colocated: bool
    """The engines are asked to share the learner's GPUs."""
    runs_beside_learner: bool
    """They sample while the learner trains."""
    server_urls: tuple[str, ...] | None = None
    """The servers that somebody else runs, or None where the job starts its own engines."""
    transport: str = "nccl"
    """How weights reach an engine on GPUs. On shared ones, CUDA IPC takes the place of `nccl`."""
    records_kept_sets: bool = False
    records_routing: bool = False
    vllm_arguments: Mapping[str, Any] = field(default_factory=dict)
    """What this kind of job needs of vLLM. These win over the user's."""


@dataclass(frozen=True)
class RewardModelRole:
    """The one process that scores episodes with a reward model."""

    gpus: int


@dataclass(frozen=True)
class TeacherRole:
    """A teacher that is not on the learner's ranks: its own engines, or the one process that asks its server."""

    name: str
    teacher: Teacher

    @property
    def engines(self) -> int:
        """The number of engines that the job starts for it."""
        return self.teacher.num_inference_engines

    @property
    def size(self) -> int:
        """An engine's tensor-parallel processes."""
        return self.teacher.inference_engine_tensor_parallel_size


@dataclass(frozen=True)
class Roles:
    """The actors that a job needs. A role that is None is not started, and takes no room."""

    learner: LearnerRole | None = None
    engines: EngineRole | None = None
    rollout_workers: int = 0
    reward_model: RewardModelRole | None = None
    reference: LearnerRole | None = None
    """The ranks of a reference model that has GPUs of its own."""
    teachers: tuple[TeacherRole, ...] = ()

    @property
    def learner_nodes(self) -> int:
        """The number of nodes that hold ranks."""
        return self.learner.nodes if self.learner else 0

    @property
    def ranks_per_node(self) -> int:
        """The ranks on each of the learner's nodes."""
        return self.learner.ranks_per_node if self.learner else 0

    @property
    def ranks(self) -> int:
        """The learner's ranks, each of which takes one GPU."""
        return self.learner_nodes * self.ranks_per_node

    @property
    def local_engines(self) -> int:
        """The number of engines that the job starts itself."""
        return self.engines.count if self.engines and self.engines.server_urls is None else 0

    @property
    def server_urls(self) -> tuple[str, ...]:
        """The addresses of the engines that somebody else runs."""
        return (self.engines.server_urls or ()) if self.engines else ()

    @property
    def engine_size(self) -> int:
        """An engine's tensor-parallel processes."""
        return self.engines.size if self.engines else 1

    @property
    def engine_gpus(self) -> int:
        """The GPUs of the job's own engines, shared or not."""
        return self.local_engines * self.engine_size

    @property
    def colocated(self) -> bool:
        """Whether the engines are asked to share the learner's GPUs."""
        return self.engines is not None and self.engines.colocated

    @property
    def can_share_one_gpu(self) -> bool:
        """Whether there is just one rank and one engine, which a machine with a single GPU runs together."""
        return self.ranks == self.engine_gpus == 1 and not self.scorer_gpus

    @property
    def reward_model_gpus(self) -> int:
        """The GPUs that the reward model has to itself."""
        return self.reward_model.gpus if self.reward_model else 0

    @property
    def scorer_blocks(self) -> list[int]:
        """The GPUs of the reference, the teachers and the reward model, as counts that must each be on one node."""
        blocks = [role.size for role in self.teachers for _ in range(role.engines)]
        if self.reference:
            blocks += [self.reference.ranks_per_node] * self.reference.nodes
        if self.reward_model_gpus:
            blocks.append(self.reward_model_gpus)
        return blocks

    @property
    def scorer_gpus(self) -> int:
        """The GPUs that those models have to themselves."""
        return sum(self.scorer_blocks)


def is_loopback(address: str) -> bool:
    """Says whether a URL, or a host with its port, names this machine."""
    return address.split("://")[-1].startswith(("127.", "localhost", "[::1]"))


def training_roles(config: Config) -> Roles:
    """Returns the roles of the training run that the config describes."""
    return sft_roles(config) if config.sft.enabled else rl_roles(config)


def rl_roles(config: Config) -> Roles:
    """Returns the roles of reinforcement learning, which are all of them."""
    generator = config.generator
    reward_model = config.rewards.model
    placement = config.trainer.placement
    reference = LearnerRole(nodes=placement.ref_num_nodes, ranks_per_node=placement.ref_num_gpus_per_node)
    teachers = teachers_of(config).items()
    return Roles(
        learner=replace(
            _policy_only(config),
            uses_reference=config.uses_reference,
            holds_reference=config.holds_reference,
            has_critic=config.uses_critic,
        ),
        engines=EngineRole(
            count=generator.num_inference_engines,
            size=generator.engine_size,
            colocated=placement.colocate_all,
            runs_beside_learner=config.max_staleness > 0,
            server_urls=None if generator.run_engines_locally else tuple(generator.remote_inference_engine_urls),
            transport=generator.weight_sync_backend,
            records_kept_sets=generator.sampling_params.sampling.records_kept_sets,
            records_routing=config.replays_routing,
        ),
        rollout_workers=config.rollout_workers,
        reward_model=RewardModelRole(gpus=int(reward_model.use_gpu)) if reward_model.path else None,
        reference=reference if config.reference_is_apart else None,
        teachers=tuple(TeacherRole(name, teacher) for name, teacher in teachers if teacher.place != "learner"),
    )


def sft_roles(config: Config) -> Roles:
    """Returns the roles of supervised fine-tuning: a learner that holds only the policy."""
    return Roles(learner=_policy_only(config))


def evaluation_roles(config: Config) -> Roles:
    """Returns the roles of an evaluation, which plays episodes as training does and has no learner."""
    roles = rl_roles(config)
    assert roles.engines
    engines = replace(roles.engines, records_routing=False)
    return replace(roles, learner=None, engines=engines, reference=None, teachers=())


def server_roles(config: Config) -> Roles:
    """Returns the roles of the Tinker server: a learner and its own engines. Clients play the episodes."""
    colocated = config.trainer.placement.colocate_all
    return Roles(
        learner=_policy_only(config),
        engines=EngineRole(
            count=config.generator.num_inference_engines,
            size=config.generator.engine_size,
            colocated=colocated,
            runs_beside_learner=not colocated,
            vllm_arguments={"enable_lora_embedding_modules": config.server.train_unembed},
        ),
    )


def _policy_only(config: Config) -> LearnerRole:
    placement = config.trainer.placement
    return LearnerRole(nodes=placement.policy_num_nodes, ranks_per_node=placement.policy_num_gpus_per_node)
