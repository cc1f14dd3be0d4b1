"""The `sft` settings."""

from typing import Annotated

from pydantic import Field

from skyrl_core.config.base import Section


class Sft(Section):
    enabled: bool = False
    """Fine-tune on the conversations in `data.train_data`, without engines or episodes. `entrypoints.sft` sets it."""
    min_reward: float | None = None
    """Leave out rows whose `reward`, or else `result`, is below this or is no number."""
    keep_cut_replies: bool = False
    """Also use traces with a reply that met the length limit, though they teach the model to stop in mid-sentence."""
    val_share: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """Without `data.val_data`, hold out this share of the tasks."""
