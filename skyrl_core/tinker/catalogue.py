"""What a tenant can look up: its runs and their checkpoints."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from skyrl_core.tinker.checkpoints import Checkpoint, Run
from skyrl_core.tinker.errors import RequestError
from skyrl_core.tinker.service import PARTS, Json, Service

_TYPES = {"weights": "training", "sampler_weights": "sampler"}


def describe_checkpoint(checkpoint: Checkpoint) -> Json:
    return {
        "checkpoint_id": f"{checkpoint.kind}/{checkpoint.name}",
        "checkpoint_type": _TYPES[checkpoint.kind],
        "tinker_path": checkpoint.path,
        "time": _date(checkpoint.time),
        "expires_at": checkpoint.expires and _date(checkpoint.expires),
        "size_bytes": checkpoint.size_bytes,
        "user_metadata": checkpoint.user_metadata,
        "base_model": checkpoint.run.base_model,
    }


def describe_weights(run: Run) -> Json:
    trained = {f"train_{part}": part in run.parts for part in PARTS}
    return {"base_model": run.base_model, "is_lora": True, "lora_rank": run.lora.rank, **trained}


def describe_runs(service: Service, tenant: str) -> dict[str, Json]:
    """Those that are open or have a checkpoint, by id, and the latest first."""
    saved = service.checkpoints.of(tenant)[::-1]
    last = {(each.run.id, each.kind): describe_checkpoint(each) for each in saved}
    models = [model for session in service.sessions.of(tenant) for model in session.models.values()]
    uses = [(each.time, each.run) for each in saved] + [(model.last_request, model.run) for model in models]
    runs: dict[str, Json] = {}
    for when, run in sorted(uses, key=lambda use: -use[0]):
        runs[run.id] = runs.get(run.id) or describe_weights(run) | {
            "training_run_id": run.id,
            "model_owner": tenant,
            "last_request_time": _date(when),
            "last_checkpoint": last.get((run.id, "weights")),
            "last_sampler_checkpoint": last.get((run.id, "sampler_weights")),
            "user_metadata": run.user_metadata,
        }
    return runs


def describe_run(service: Service, tenant: str, run_id: str) -> Json:
    if not (run := describe_runs(service, tenant).get(run_id)):
        raise RequestError(f"You have no training run {run_id[:100]}", 404)
    return run


def page(name: str, items: list[Any], query: Mapping[str, str]) -> Json:
    numbers = query.get("offset", "0"), query.get("limit", "100")
    if not all(text.isdecimal() and len(text) < 10 for text in numbers):
        raise RequestError("offset and limit must be whole numbers")
    offset, limit = map(int, numbers)
    return {name: items[offset:][:limit], "cursor": {"offset": offset, "limit": limit, "total_count": len(items)}}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
