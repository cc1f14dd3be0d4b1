"""The `plan` settings, which only `entrypoints.plan` reads. The defaults describe H100s."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from skyrl_core.config.base import Fraction, Section, Share


class Plan(Section):
    """The workload and the hardware that the planner assumes."""

    from_run: str | None = None
    """The planner measures the earlier run in this folder.

    That run's episodes and times replace `episode_sec`, `episode_spread`, `generating_share`, `episode_tokens`,
    `learner_tokens_per_sec`, `sync_sec` and `startup_sec`.
    """
    episode_sec: PositiveFloat | None = None
    """The median episode holds its trial slot for this long, with an idle engine and no time limit."""
    episode_spread: NonNegativeFloat = 0.5
    """The logarithm of an episode's time has this standard deviation."""
    generating_share: Share = 0.5
    """An episode waits for the engine during this share of its time."""
    episode_tokens: PositiveInt | None = None
    """The planner assumes episodes of this many tokens. Null means half of the context window."""
    learner_tokens_per_sec: PositiveFloat | None = None
    """Each learner rank trains at this speed. Null derives it from the model, `gpu_tflops` and `learner_mfu`."""
    sync_sec: NonNegativeFloat = 15
    """The planner assumes that a weight sync takes this long."""
    startup_sec: NonNegativeFloat = 300
    """The planner assumes this time from the job's start to its first episode."""
    half_speed_requests: PositiveFloat = 16
    """With this many requests, an engine serves each at half the speed of a single one."""
    parameters: PositiveFloat = 8.2e9
    """If you set this, the planner assumes a model of this many parameters, and does not read the named one."""
    kv_bytes_per_token: PositiveFloat = 147456
    """A token's keys and values take this much over all layers, in the engines' dtype.

    Unless you set this or `parameters`, the planner works it out from the model.
    """
    gpu_memory_gb: PositiveFloat = 80
    """The planner assumes that each GPU has this many GiB. Unless you set it, `check.gpu_memory_gb` serves too."""
    gpu_tflops: PositiveFloat = 989
    """The planner assumes that each GPU has this dense bf16 peak."""
    learner_mfu: Fraction = 0.3
    """The learner reaches this share of `gpu_tflops`, in the operations of the active weights and of attention."""
