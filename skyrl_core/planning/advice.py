"""A config's prediction, its bottleneck, and a better way to use the same GPUs, as text."""

import math
from dataclasses import dataclass
from datetime import timedelta

from skyrl_core.config.generic import EPISODE_SECTION, generic_settings
from skyrl_core.config.schema import Config
from skyrl_core.placement.forecast import GIB, Forecast
from skyrl_core.placement.memory_check import describe_forecast
from skyrl_core.planning.model import PlannedModel, context_window, planned_model
from skyrl_core.planning.search import MAX_GROUPS_IN_SEARCH, SplitRules, find_better_setup, find_bottleneck
from skyrl_core.planning.simulation import Prediction, Setup, simulate
from skyrl_core.planning.workload import Workload, find_workload

_CONCURRENCY_KEY = f"{EPISODE_SECTION}.n_concurrent_trials"
_MAX_GROUPS = 128
_MANY_TIMEOUTS = 0.2


@dataclass(frozen=True)
class Plan:
    """What the planner says about one config."""

    prediction: Prediction
    bottleneck: str
    proposal: dict[str, int]
    """The overrides that it proposes. There are none if nothing is worth changing."""
    proposed: Prediction
    """The prediction with those overrides."""
    text: str


@dataclass(frozen=True)
class _CacheUse:
    """One engine's KV cache against the demands on it, all in tokens."""

    capacity: float
    needed: float
    context_window: int


def make_plan(config: Config) -> Plan:
    """Simulates the config's run, and variants of it on the same GPUs."""
    workload = find_workload(config)  # first, so that missing times are refused before the Hub is asked for the model
    model = planned_model(config)
    setup = _setup(config, workload, model)
    rules = _split_rules(config, model)
    prediction = simulate(setup.shrunk(_MAX_GROUPS), workload)
    bottleneck = find_bottleneck(setup, workload)

    best = find_better_setup(setup, workload, rules)
    proposal = _overrides(setup, best, rules.gpus_per_node)
    if proposal:
        proposed = simulate(best.shrunk(_MAX_GROUPS), workload)
        proposal_lines = [" ".join(f"{key}={value}" for key, value in proposal.items()), *_describe(proposed, best)]
    else:
        proposed = prediction
        proposal_lines = ["None of the splits and limits that were tried is 5% better"]

    running_episodes = setup.slots * (1 - prediction.slots_idle)
    cache = _CacheUse(
        capacity=model.kv_cache_tokens,
        needed=running_episodes / setup.engines * workload.mean_cached_tokens,
        context_window=context_window(config),
    )
    memory = model.forecast(config.learner_ranks)
    sections = {
        "Prediction": _describe(prediction, setup),
        "Memory": [*describe_forecast(memory, model.shapes), _describe_cache(cache, model.kv_bytes_per_token)],
        "Warnings": _warnings(setup, prediction, cache, memory),
        f"Bottleneck: {bottleneck.name}": [
            f"Twice the {resource}: {gain - 1:+z.0%} steps an hour" for resource, gain in bottleneck.gains.items()
        ],
        "Proposal, on the same GPUs": proposal_lines,
        "Assumptions": _assumptions(model, setup, workload),
    }
    text = "\n".join(_section(title, lines) for title, lines in sections.items() if lines)
    return Plan(prediction=prediction, bottleneck=bottleneck.name, proposal=proposal, proposed=proposed, text=text)


def _setup(config: Config, workload: Workload, model: PlannedModel) -> Setup:
    trainer = config.trainer
    generator = config.generator
    settings = generic_settings(config)
    # Long enough for the head start that staleness allows not to count, unless the run is shorter.
    steps = min(trainer.max_steps or math.inf, 40 + 2 * min(config.max_staleness, 30))
    episodes_in_cache = model.kv_cache_tokens / workload.mean_cached_tokens
    return Setup(
        ranks=config.learner_ranks,
        engines=generator.num_inference_engines,
        slots=settings.concurrent_episodes,
        parallel_groups=trainer.fully_async.num_parallel_generation_workers,
        batch_size=trainer.train_batch_size,
        group_size=generator.n_samples_per_prompt,
        max_staleness=config.max_staleness,
        steps=max(int(steps), 2),
        requests_per_engine=max(min(generator.max_num_seqs, episodes_in_cache), 1),
        half_speed_requests=config.plan.half_speed_requests,
        time_limit_sec=settings.time_limit_sec or math.inf,
    )


def _split_rules(config: Config, model: PlannedModel) -> SplitRules:
    placement = config.trainer.placement

    def suits_learner(ranks: int) -> bool:
        if not config.trainer.policy_mesh.fits(ranks):
            return False
        return ranks >= config.learner_ranks or not model.forecast(ranks).excess

    return SplitRules(
        movable=config.generator.run_engines_locally and not placement.colocate_all,
        gpus_per_node=placement.policy_num_gpus_per_node,
        gpus_per_engine=config.generator.engine_size,
        suits_learner=suits_learner,
    )


def _overrides(setup: Setup, best: Setup, gpus_per_node: int) -> dict[str, int]:
    """Returns the settings that turn `setup` into `best`."""

    def as_settings(option: Setup) -> dict[str, int]:
        return {
            "trainer.placement.policy_num_nodes": int(option.ranks // gpus_per_node),
            "generator.num_inference_engines": int(option.engines),
            _CONCURRENCY_KEY: option.slots,
            "trainer.fully_async.num_parallel_generation_workers": option.parallel_groups,
        }

    current = as_settings(setup)
    return {key: value for key, value in as_settings(best).items() if value != current[key]}


def _section(title: str, lines: list[str]) -> str:
    return f"{title}\n" + "".join(f"  {line}\n" for line in lines)


def _describe(prediction: Prediction, setup: Setup) -> list[str]:
    first_step = timedelta(seconds=round(prediction.first_step_sec))
    return [
        f"Step 1 after {first_step}, then {prediction.steps_per_hour:.3g} steps an hour",
        f"Staleness {prediction.staleness_mean:.1f} on average and at most {prediction.staleness_max}, "
        f"of {setup.max_staleness}",
        f"Idle: the learner {prediction.learner_idle:.0%} of the time, "
        f"and {prediction.slots_idle:z.0%} of the trial slots",
        f"An engine has {prediction.requests_per_engine:.1f} requests; "
        f"{prediction.timed_out:.0%} of episodes run out of time",
    ]


def _describe_cache(cache: _CacheUse, kv_bytes_per_token: float) -> str:
    per_token = kv_bytes_per_token / GIB
    return (
        f"An engine's KV cache holds {cache.capacity:,.0f} tokens ({cache.capacity * per_token:.1f} GiB), and its "
        f"episodes take {cache.needed:,.0f} ({cache.needed * per_token:.1f} GiB)"
    )


def _warnings(setup: Setup, prediction: Prediction, cache: _CacheUse, memory: Forecast) -> list[str]:
    lines = []
    if prediction.timed_out > _MANY_TIMEOUTS:
        lines.append(
            f"{prediction.timed_out:.0%} of trials run into the {setup.time_limit_sec:g} s limit. "
            f"Lower {_CONCURRENCY_KEY} or max_episodes, add engines, or raise override_timeout_sec"
        )
    if cache.capacity < cache.context_window:
        lines.append("The KV cache cannot hold one context window, so vLLM will not start")
    elif cache.needed > cache.capacity:
        lines.append("The episodes do not fit the KV cache, so turns will be prefilled again, which is not simulated")
    if memory.excess:
        lines.append("The run is predicted not to fit in memory. `check` with check.gpu_memory_gb says what would")
    return lines


def _assumptions(model: PlannedModel, setup: Setup, workload: Workload) -> list[str]:
    plan = model.config.plan
    lines = [
        workload.source,
        f"A rank trains {workload.learner_tokens_per_sec:,.0f} tokens a second, however many there are; a sync takes "
        f"{workload.sync_sec:.3g} s, and start-up {workload.startup_sec:.0f} s",
        f"Engines share the load evenly, halve a request's speed at {plan.half_speed_requests:g} more requests, and "
        f"run at most {setup.requests_per_engine:.0f} at once",
        f"The model is {model.name}, with {model.shapes.policy.parameters / 1e9:.3g}B parameters, and a GPU has "
        f"{model.gpu_memory_gb:g} GiB",
        "Learner, engines and sandboxes do not slow each other, and the sandbox provider grants every slot",
        f"{setup.steps} steps are simulated, without evaluations, checkpoints, group deadlines or refill",
    ]
    if not math.isfinite(setup.time_limit_sec):
        lines.append("There is no override_timeout_sec, and the tasks' own time limits are not read")
    if setup.batch_size > MAX_GROUPS_IN_SEARCH:
        lines.append(
            f"Everything is scaled down in proportion to batches of at most {_MAX_GROUPS} groups, and of "
            f"{MAX_GROUPS_IN_SEARCH} for the bottleneck and the search"
        )
    return lines
