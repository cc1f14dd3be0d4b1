"""The `sft` settings."""

from typing import Annotated

from pydantic import Field

from skyrl_core.config.base import Section
from skyrl_core.config.markers import Switch, UnusedIf

_WITHOUT_VAL_DATA = UnusedIf("data.val_data is given", lambda run: run.config.data.val_data)


class Sft(Section):
    """Supervised fine-tuning, and which conversations it uses."""

    enabled: Annotated[bool, Switch("this is no fine-tuning run")] = False
    """The run fine-tunes on the conversations in `data.train_data`, without engines. `skyrl-core sft` sets this."""
    prompt_column: str | None = None
    """This column holds a row's chat or its prompt. Null finds it by [the usual names](sft.md#forms)."""
    reply_column: str | None = None
    """This column holds the reply to that prompt. Null finds it by the usual names, unless the chat has its replies."""
    max_left_out_share: Annotated[float, Field(ge=0, le=1)] = 0.5
    """Fine-tuning stops if it would [leave out](sft.md#rows-that-are-left-out) more than this share of a source."""
    min_reward: float | None = None
    """Fine-tuning leaves out rows whose `reward`, or else `result`, is below this or is no number."""
    keep_cut_replies: bool = False
    """Fine-tuning also uses traces with a reply that met the length limit, though they teach stopping mid-sentence."""
    val_share: Annotated[float, Field(ge=0, lt=1), _WITHOUT_VAL_DATA] = 0.05
    """Without `data.val_data`, fine-tuning holds out this share of the tasks for validation."""
