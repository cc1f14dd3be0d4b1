"""Numbers about groups of episodes. Masked episodes are counted, and left out of every mean."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median

from skyrl_core.trajectory import GroupSummary


def _scores(groups: Sequence[GroupSummary], prefix: str, mean_name: str) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group.episodes]
    by_group = [[episode.reward for episode in group.episodes if episode.reward is not None] for group in groups]
    metrics: dict[str, float] = {f"{prefix}/masked_episodes": sum(episode.reward is None for episode in episodes)}
    metrics |= Counter(f"{prefix}/errors/{episode.error}" for episode in episodes if episode.error)
    if scored := [rewards for rewards in by_group if rewards]:
        metrics[f"{prefix}/{mean_name}"] = fmean(reward for rewards in scored for reward in rewards)
        metrics[f"{prefix}/avg_pass_at_{len(groups[0].episodes)}"] = fmean(max(rewards) > 0 for rewards in scored)
    return metrics


def reward_metrics(groups: Sequence[GroupSummary]) -> dict[str, float]:
    return _scores(groups, "reward", "avg_raw_reward")


def evaluation_metrics(groups: Sequence[GroupSummary]) -> dict[str, float]:
    return _scores(groups, "eval", "avg_reward") | {"eval/tasks": len(groups)}


def error_counts(group: GroupSummary) -> Counter[str]:
    """Every attempt that ended in an error, by its class and what became of it."""
    final = [f"{episode.error}/{episode.treatment}" for episode in group.episodes if episode.error]
    earlier = [f"{error}/retried" for episode in group.episodes for error in episode.retried]
    treatments = [f"treatments/{episode.treatment}" for episode in group.episodes]
    return Counter([*(f"errors/{name}" for name in final + earlier), *treatments])


def engine_metrics(engines: Sequence[dict[str, float]]) -> dict[str, float]:
    """The highest peak, the median of the medians, and the sum of anything else."""
    metrics = {}
    for name in {name for engine in engines for name in engine}:
        values = [engine[name] for engine in engines if name in engine]
        combined = (
            max(values) if name.endswith("_peak") else median(values) if name.endswith("_median") else sum(values)
        )
        metrics[f"engines/{name}"] = combined
    return metrics


def staleness_metrics(groups: Sequence[GroupSummary], version: int) -> dict[str, float]:
    staleness = [0 if group.oldest_version is None else version - group.oldest_version for group in groups]
    return {"async/staleness_max": max(staleness), "async/staleness_mean": fmean(staleness)}


def why_no_update(metrics: dict[str, float]) -> str:
    if metrics["policy/trained_tokens"]:
        return "the gradient was not finite"
    errors = [f"{key.rpartition('/')[2]} ({count})" for key, count in metrics.items() if "reward/errors/" in key]
    return f"no episode had tokens to train, after {', '.join(errors) or 'no error'}"
