"""The `server` settings, which only `entrypoints.serve` reads."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from skyrl_core.config.base import Section


class Server(Section):
    """Where the Tinker-compatible server listens, and the limits on its clients."""

    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """[`skyrl-core serve`](tinker.md) listens on this address. Any but loopback needs `SKYRL_CORE_API_KEYS`."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The server listens on this port, or with 0 on a free one. The run's `endpoint.json` has the URL."""
    model_name: str | None = None
    """Clients name this `base_model`, and load their tokeniser by it. Null means `trainer.policy.model.path`."""
    train_unembed: bool = True
    """Clients may adapt the output head. Turn this off for a model whose head vLLM cannot adapt."""
    max_models: PositiveInt = 8
    """The server holds at most this many training clients.

    Each keeps an adapter of the largest rank, its gradient and two moments.
    """
    max_sessions: PositiveInt = 256
    """A tenant has at most this many sessions at once."""
    max_samplers: PositiveInt = 64
    """A session has at most this many sampling clients. One more ends the one that has been unused for longest."""
    session_timeout_sec: PositiveFloat = 300
    """A session that is silent for this long ends, and a missing `seq_id` is awaited for this long."""
    max_request_bytes: PositiveInt = 32 * 2**20
    """A request's body may have this size, and so may its tensors once they are made dense."""
    max_queued_requests: PositiveInt = 256
    """This many requests of a training client may wait for their turn. More get status 429, which the SDK retries."""
    max_queued_samples: PositiveInt = 4096
    """A tenant may have this many unfinished sampled sequences. More get status 429, which the SDK retries."""
