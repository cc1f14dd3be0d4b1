from collections import Counter

import pytest

from skyrl_core.config.load import load_config
from skyrl_core.errors import RunError
from skyrl_core.tracking.metrics import ending_metrics
from skyrl_core.tracking.watchdog import Watchdog, explain_rollouts
from skyrl_core.trajectory import EpisodeSummary, GroupSummary

CONFIG = load_config(["trainer.watchdog.max_steps_without_signal=3"])
HEALTHY = {
    "policy/updated": 1,
    "policy/trained_tokens": 9,
    "policy/entropy": 0.5,
    "policy/logprob_gap": 0.02,
    "reward/groups_with_signal": 1,
    "reward/avg_raw_reward": 0.0,
}


def group(masked, error="SandboxError"):
    episodes = [EpisodeSummary(None, "mask", error, 0, 0, (), 100)] * masked
    return GroupSummary(episodes + [EpisodeSummary(1, "passthrough", None, 9, 3, (), 3)] * (8 - masked), 0, None)


def test_it_stops_a_run_only_when_most_episodes_are_masked():
    watchdog = Watchdog(CONFIG)
    for ended in [group(7)] * 10 + [group(0)] * 32 + [group(6, "GroupDeadline")] * 200 + [group(4)] * 32:
        watchdog.see_group(ended)
    with pytest.raises(RunError, match=r"129 of the last 256 episodes were masked, after SandboxError \(129\)"):
        watchdog.see_group(group(5))


def test_it_stops_a_run_whose_advantages_stay_zero():
    watchdog = Watchdog(CONFIG)
    for signal in (0, 0, 1, 0, 0):
        watchdog.see_step(HEALTHY | {"reward/groups_with_signal": signal})
    with pytest.raises(RunError, match="too hard or too easy"):
        watchdog.see_step(HEALTHY | {"reward/groups_with_signal": 0})


@pytest.mark.parametrize(
    ("change", "expected"), [({"policy/entropy": 0.007}, "0.5 to 0.007"), ({"policy/logprob_gap": 0.11}, "to 0.11")]
)
def test_it_warns_of_a_trend_once_and_across_a_resume(change, expected):
    watchdog = Watchdog(CONFIG, [{"step": 0}, *[HEALTHY] * 3])
    warnings = [watchdog.see_step(row) for row in [HEALTHY] * 5 + [HEALTHY | change] * 5]
    assert [len(found) for found in warnings] == [0] * 7 + [1, 0, 0] and expected in warnings[7][0]


def test_the_original_stall_is_put_down_to_timeouts_and_stragglers():
    endings = {"errors/AgentTimeoutError/passthrough": 36, "treatments/passthrough": 40}
    episodes, seconds = Counter(ended=60, generating=20), Counter(generating=90, acting=10)
    text = "\n".join(explain_rollouts(CONFIG, episodes, seconds, Counter(), endings))
    for expected in ("generating 90%", "num_inference_engines", "group_deadline_sec", "Most episodes run out of time"):
        assert expected in text


@pytest.mark.parametrize(
    ("recipe", "phase", "expected"),
    [
        ("quickstart", "starting", "Sandboxes start slowly"),
        ("quickstart", "verifying", "verifier_override_timeout_sec"),
        ("quickstart", "acting", "max_episodes"),
        ("tools", "acting", "tools.max_turns"),
        ("documents", "verifying", "time: raise rewards.judge.max_concurrent"),
        ("nemo_gym", "acting", "nemo_gym.timeout_sec"),
    ],
)
def test_the_advice_is_for_the_runs_own_environment(recipe, phase, expected):
    config = load_config([f"+recipe={recipe}", *["rewards.judge.model=openai/judge"] * (recipe == "documents")])
    assert expected in explain_rollouts(config, Counter([phase]), Counter([phase]), Counter(), {})[-1]


def test_lengths_of_dropped_and_trained_episodes():
    metrics = ending_metrics(kept=[group(2)], dropped=[group(0)])
    assert (metrics["lengths/trained_mean"], metrics["lengths/dropped_mean"]) == (3, (2 * 100 + 8 * 3) / 10)
