"""Plans the learner's work on a batch, for a step and for its replay alike."""

from collections.abc import Sequence

from skyrl_core.config.distillation import teacher_terms
from skyrl_core.config.schema import Config
from skyrl_core.models.source import ModelSource, packs
from skyrl_core.placement.layout import Layout
from skyrl_core.scheduling.batch import PlannedEpisode, RankPlan, plan_step, plan_update
from skyrl_core.trajectory import GroupSummary


def plan_batch(
    groups: Sequence[GroupSummary], config: Config, model: ModelSource, layout: Layout
) -> list[list[RankPlan]]:
    """Returns each rank's mini-batches. Fine-tuning has one, whose loss is the mean over its tokens."""
    padded = not packs(config, model)
    ranks = layout.roles.ranks
    window = model.context_window
    if not config.sft.enabled:
        teachers = teacher_terms(config)
        return plan_step(groups, config.trainer, ranks, window, padded=padded, teachers=teachers, room=layout.room)
    (examples,) = groups
    tokens = sum(summary.trained_tokens for summary in examples.episodes)
    planned = [
        PlannedEpisode(
            path=str(examples.path),
            index=index,
            length=summary.length,
            advantage=1.0,
            token_weight=1 / tokens,
            kl_weight=0,
            entropy_weight=0,
            branches=summary.branches,
        )
        for index, summary in enumerate(examples.episodes)
    ]
    return [[plan] for plan in plan_update(planned, config.trainer, ranks, window, padded=padded, room=layout.room)]
