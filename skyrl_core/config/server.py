"""The `server` settings, which only `entrypoints.serve` reads."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from skyrl_core.config.base import Section


class Server(Section):
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """Where [`entrypoints.serve`](tinker.md) listens. Any address but loopback needs `SKYRL_CORE_API_KEYS`."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """0 for a free one. The run's `endpoint.json` has the URL."""
    model_name: str | None = None
    """The `base_model` that clients name, and load their tokeniser by; null for `trainer.policy.model.path`."""
    train_unembed: bool = True
    """Whether clients may adapt the output head. Turn it off for a model whose head vLLM cannot adapt."""
    max_models: PositiveInt = 8
    """Training clients at once. Each keeps an adapter of the largest rank, its gradient and two moments."""
    max_sessions: PositiveInt = 256
    """A tenant's sessions at once."""
    max_samplers: PositiveInt = 64
    """A session's sampling clients. One more ends the one that has been unused for longest."""
    session_timeout_sec: PositiveFloat = 300
    """A session that is silent for this long ends, and a missing `seq_id` is awaited for this long."""
    max_request_bytes: PositiveInt = 32 * 2**20
    """A request's body, and also its tensors once they are made dense."""
    max_queued_requests: PositiveInt = 256
    """A training client's requests that wait for their turn. More get status 429, which the SDK retries."""
    max_queued_samples: PositiveInt = 4096
    """The same for a tenant's unfinished sampled sequences."""
