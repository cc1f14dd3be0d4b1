"""The `plan` settings, which only `entrypoints.plan` reads. The defaults describe Qwen3-8B on H100s."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from skyrl_core.config.base import Fraction, Section


class Plan(Section):
    from_run: str | None = None
    """An earlier run's folder. Its episodes, and its learner's, sync and start-up times, replace the next seven."""
    episode_sec: PositiveFloat | None = None
    """The median episode's time in its trial slot, with an idle engine and no time limit."""
    episode_spread: NonNegativeFloat = 0.5
    """The standard deviation of that time's logarithm."""
    generating_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The share of that time in which it waits for the engine."""
    episode_tokens: PositiveInt | None = None
    """An episode's length; null for half of the context window."""
    learner_tokens_per_sec: PositiveFloat | None = None
    """For each rank; null to derive it from `parameters`, `gpu_tflops` and `learner_mfu`."""
    sync_sec: NonNegativeFloat = 15
    """A weight sync."""
    startup_sec: NonNegativeFloat = 300
    """From the job's start to its first episode."""
    half_speed_requests: PositiveFloat = 16
    """With this many requests, an engine serves each at half the speed of a single one."""
    parameters: PositiveFloat = 8.2e9
    """The model's. It and the next are read from the model if that is a folder."""
    kv_bytes_per_token: PositiveFloat = 147456
    """Keys and values over all layers, in the engines' dtype."""
    gpu_memory_gb: PositiveFloat = 80
    """Each GPU's."""
    gpu_tflops: PositiveFloat = 989
    """Its dense bf16 peak."""
    learner_mfu: Fraction = 0.3
    """The share of that peak which the learner reaches, at 6 operations for each parameter and token."""
