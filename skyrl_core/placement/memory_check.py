"""Says what the forecast has found, and refuses a job that cannot fit."""

from dataclasses import dataclass

from skyrl_core.config.schema import Config
from skyrl_core.errors import UserError
from skyrl_core.placement.forecast import GIB, Forecast, Hardware, Need, forecast
from skyrl_core.placement.remedies import as_arguments, find_remedy
from skyrl_core.placement.roles import Roles
from skyrl_core.placement.shapes import RunShapes

_NO_REMEDY = "No overrides that were tried make it fit. Take more or larger GPUs, LoRA, or a smaller model."
_WHOLE_WINDOW = (
    "That is for episodes of {:,} tokens, the model's whole window. If yours are shorter, set "
    "generator.engine_init_kwargs.max_model_len."
)


@dataclass(frozen=True)
class MemoryCheck:
    """A forecast that lets the job start, in words."""

    forecast: Forecast
    lines: list[str]
    warnings: list[str]


def check_memory(config: Config, roles: Roles, shapes: RunShapes, hardware: Hardware) -> MemoryCheck:
    """Predicts a job's memory on GPUs, and raises `UserError` if it cannot fit, unless `check.memory` is `warn`."""
    found = forecast(config, roles, shapes, hardware)
    lines = describe_forecast(found, shapes)
    short = [need for need in found.needs if need.excess]
    if not short:
        return MemoryCheck(found, lines, [])
    remedy = find_remedy(config, roles, shapes, hardware)
    advice = f"These overrides are predicted to fit: {as_arguments(remedy)}" if remedy else _NO_REMEDY
    if not config.generator.engine_init_kwargs.max_model_len and not all(need.on_host for need in short):
        advice = f"{_WHOLE_WINDOW.format(shapes.window)} {advice}"
    if config.check.memory == "refuse" and any(need.cannot_fit for need in short):
        heading = "The layout does not fit in memory, by a prediction that check.memory=warn overrules:"
        raise UserError("\n  ".join([heading, *map(describe_need, short), advice]))
    return MemoryCheck(found, lines, [*(f"Memory may run out. {describe_need(need)}" for need in short), advice])


def describe_forecast(found: Forecast, shapes: RunShapes) -> list[str]:
    """Returns a line for each need, and for what has been decided."""
    lines = [describe_need(need) for need in found.needs if need.is_shown]
    if found.tokens and not shapes.knows_layers:
        lines.append("Activations are not counted, since a model is not of a listed family")
    elif found.tokens:
        selective = ", with selective checkpointing" if found.room and found.room.is_selective else ""
        lines.append(f"That is for micro-batches of up to {found.tokens:,} tokens{selective}")
    if found.engines_sleep:
        lines.append("The engines sleep while the learner trains")
    return lines


def describe_need(need: Need) -> str:
    """Gives the total and its parts. A node's memory is also given in GB, as disks and checkpoints are."""

    def size(count: float) -> str:
        return f"{count / GIB:.1f} GiB ({count / 1e9:.0f} GB)" if need.on_host else f"{count / GIB:.1f} GiB"

    kind = " of host memory" if need.on_host else ""
    available = "" if need.available is None else f", and {need.where} has {size(need.available)}"
    parts = ", ".join(f"{size(part.size)} for {part.name}" for part in need.parts if part.size)
    return f"{need.who} needs {size(need.total)}{kind}{available}: {parts}"
