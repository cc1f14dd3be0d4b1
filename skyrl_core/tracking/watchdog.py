"""Signs that a run has stalled or is going wrong, and what to tell its user. It has no clock and calls nothing."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from statistics import fmean

from skyrl_core.config.schema import Config
from skyrl_core.config.support import HARBOR
from skyrl_core.config.tool_use import DOCUMENTS, NEMO_GYM, STOCKROOM
from skyrl_core.errors import RunError
from skyrl_core.tracking.metrics import why_no_update
from skyrl_core.trajectory import GROUP_DEADLINE, WORKER_LOST, GroupSummary

_MOST_IDLE_STEPS = 5
_FEWEST_EPISODES = 256
_TREND_STEPS = 3
_COLLAPSED_SHARE = 0.1
_HARMLESS_GAP = 0.1


class Watchdog:
    def __init__(self, config: Config, earlier_steps: Sequence[Mapping[str, float | None]] = ()) -> None:
        self._limits = config.trainer.watchdog
        window = max(4 * config.trainer.train_batch_size * config.generator.n_samples_per_prompt, _FEWEST_EPISODES)
        self._recent: deque[str | None] = deque(maxlen=window)  # a masked episode's error, else None
        self._idle_steps = self._flat_steps = 0
        self._series: dict[str, list[float]] = {"policy/entropy": [], "policy/logprob_gap": []}
        self._warned: set[str] = set()
        for row in earlier_steps:
            self._remember(row)

    def see_group(self, group: GroupSummary) -> None:
        """Raises if most episodes are masked."""
        recent, limit = self._recent, self._limits.max_masked_share
        counted = (e for e in group.episodes if e.error not in (GROUP_DEADLINE, WORKER_LOST) and not e.held)
        recent.extend((e.error or "an error in the group") if e.treatment == "mask" else None for e in counted)
        if len(recent) == recent.maxlen and (masked := len(recent) - recent.count(None)) > limit * len(recent):
            raise RunError(
                f"{masked} of the last {len(recent)} episodes were masked, after "
                f"{_listed(Counter(filter(None, recent)))}; trainer.watchdog.max_masked_share={limit:g}"
            )

    def see_step(self, metrics: Mapping[str, float], *, whole_run: int | None = None) -> list[str]:
        """Returns new warnings, and raises if nothing is learnt. `whole_run` is the number of steps, at the last."""
        self._idle_steps = 0 if metrics["policy/updated"] else self._idle_steps + 1
        if self._idle_steps in (_MOST_IDLE_STEPS, whole_run):
            raise RunError(f"The last {self._idle_steps} step(s) made no update: {why_no_update(metrics)}")
        self._flat_steps = 0 if metrics["reward/groups_with_signal"] else self._flat_steps + 1
        if self._flat_steps >= self._limits.max_steps_without_signal:
            raise RunError(
                f"Every advantage was 0 for trainer.watchdog.max_steps_without_signal={self._flat_steps} steps, with a "
                f"mean reward of {metrics['reward/avg_raw_reward']:.3g}: the tasks are too hard or too easy, or their "
                "verifiers are broken"
            )
        self._remember(metrics)
        trends = self._trends()
        new, self._warned = trends.keys() - self._warned, self._warned | set(trends)
        return [trends[name] for name in sorted(new)]

    def _remember(self, row: Mapping[str, float | None]) -> None:
        for name, values in self._series.items():
            if row.get("policy/trained_tokens") and (value := row.get(name)) is not None:
                values.append(value)

    def _trends(self) -> dict[str, str]:
        if any(len(values) < 2 * _TREND_STEPS for values in self._series.values()):
            return {}
        entropy, gap = ((fmean(v[:_TREND_STEPS]), fmean(v[-_TREND_STEPS:])) for v in self._series.values())
        found = {}
        if entropy[1] < _COLLAPSED_SHARE * entropy[0]:
            found["entropy"] = (
                f"Entropy has fallen from {entropy[0]:.3g} to {entropy[1]:.3g}. Unless the tasks are solved, the "
                "policy is collapsing: go back to a checkpoint, with a lower learning rate or use_entropy_loss"
            )
        if gap[1] > max(_HARMLESS_GAP, 2 * gap[0]):
            found["gap"] = (
                f"The logprob gap between learner and engines has grown from {gap[0]:.3g} to {gap[1]:.3g}: lower "
                "trainer.fully_async.max_staleness_steps or the learning rate"
            )
        return found


def explain_rollouts(
    config: Config, episodes: Counter[str], seconds: Counter[str], retried: Counter[str], endings: Mapping[str, float]
) -> list[str]:
    """From the running groups' episodes by phase, their time and retries, and how other groups have ended."""
    lines, advice = [], _advice(config)
    total = seconds.total()
    if total:
        shares = ", ".join(
            f"{phase} {value / total:.0%}" for phase, value in seconds.most_common() if value >= total / 200
        )
        lines += [f"Episodes of running groups: {_listed(episodes, 7)}", f"Their time so far: {shares}"]
    if retried:
        lines.append(f"They were retried after {_listed(retried)}")
    errors = Counter({key.removeprefix("errors/"): int(n) for key, n in endings.items() if key.startswith("errors/")})
    if errors:
        lines.append(f"Errors in the groups that have ended: {_listed(errors)}")
    if total:
        lines.append(advice[seconds.most_common(1)[0][0]])
    if episodes["ended"] > episodes.total() / 2:
        lines.append("Groups wait for their slowest episodes: set trainer.fully_async.group_deadline_sec")
    timeouts = sum(count for name, count in errors.items() if name.startswith("AgentTimeoutError"))
    if timeouts > sum(count for key, count in endings.items() if key.startswith("treatments/")) / 2:
        lines.append(advice["timeouts"])
    return lines


def _advice(config: Config) -> dict[str, str]:
    """By phase. It names only settings that this run reads."""
    name, rewards, fewer = config.environment_class, config.rewards, f"lower {HARBOR}.n_concurrent_trials"
    starting = f"The environment takes long to reach its first request: look at what it sets up, or {fewer}"
    limits, scoring = ["the environment's limit on turns", "its time limit"], []
    if name == Config().environment_class:
        starting = f"Sandboxes start slowly: look at their provider, build images beforehand, or {fewer}"
        limits = [f"{HARBOR}.max_episodes", f"{HARBOR}.override_timeout_sec"]
        scoring.append(f"lower {HARBOR}.verifier_override_timeout_sec")
    elif name in (STOCKROOM, DOCUMENTS):
        limits = ["tools.max_turns", "tools.episode_timeout_sec"]
    elif name == NEMO_GYM:
        limits = ["the limit on steps of Gym's agent", "nemo_gym.timeout_sec"]
    scoring += ["raise rewards.judge.max_concurrent"] * bool(rewards.judge.model)
    scoring += ["set rewards.model.use_gpu"] * bool(rewards.model.path and not rewards.model.use_gpu)
    scoring += ["speed up rewards.function.path"] * bool(rewards.function.path)
    return {
        "queued": f"Episodes wait for a trial slot: raise {HARBOR}.n_concurrent_trials, or lower "
        "trainer.fully_async.num_parallel_generation_workers so that the oldest groups finish sooner",
        "starting": starting,
        "generating": f"The engines are the limit: raise generator.num_inference_engines, or {fewer} or "
        "generator.sampling_params.max_generate_length",
        "acting": f"Commands or the agent's own code take the time: lower {' or '.join(limits)}, or raise "
        "generator.num_rollout_workers if their processes are busy",
        "verifying": f"Scoring takes the time: {', or '.join(scoring) or 'look at what grades the episodes'}",
        "retrying": f"Episodes wait to be retried: mend the cause, or lower {HARBOR}.max_retries or max_wait_sec",
        "timeouts": f"Most episodes run out of time: {fewer}, or raise {limits[1]}",
    }


def _listed(counts: Counter[str], most: int = 4) -> str:
    return ", ".join(f"{name} ({count})" for name, count in counts.most_common(most))
