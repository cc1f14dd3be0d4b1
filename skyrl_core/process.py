"""Set-up that every process of a run shares."""

import gc
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

# Each of these libraries contacts an outside address unless it is told not to.
NO_PHONING_HOME = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # or `ray start --head` reports that the statistics are off
    "VLLM_NO_USAGE_STATS": "1",
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
}

# litellm's own cap is 500 connections to one host. Its 0, for "no limit", would leave aiohttp's cap of 100.
NO_CONNECTION_CAP = {"AIOHTTP_CONNECTOR_LIMIT": "1000000", "AIOHTTP_CONNECTOR_LIMIT_PER_HOST": "1000000"}


def stop_phoning_home() -> dict[str, str]:
    """Switches the libraries' telemetry off, and returns the values in force.

    Call it before importing them. A value that the user has set stays.
    """
    return {name: os.environ.setdefault(name, value) for name, value in NO_PHONING_HOME.items()}


@contextmanager
def noting_signals(numbers: Iterable[signal.Signals]) -> Iterator[list[int]]:
    """Yields a list that collects these signals as they arrive, so that they end nothing. An ignored one stays so."""
    noted: list[int] = []
    heard = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, lambda number, _: noted.append(number)) for number in heard}
    try:
        yield noted
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def collect_less_often() -> None:
    """Makes garbage collection rarer. At Python's default, it takes a sixth of the time that vLLM takes to import."""
    gc.set_threshold(50_000)


def import_for_good(*modules: str) -> None:
    """Imports large libraries without collecting garbage, and keeps later collections from walking their objects."""
    if all(module in sys.modules for module in modules):
        return
    gc.disable()
    try:
        for module in modules:
            import_module(module)
        gc.freeze()
    finally:
        gc.enable()


def point_gloo_at(address: str) -> None:
    """Makes gloo use the interface that has `address`, unless the user has chosen one.

    gloo would otherwise go by the host's name, which often resolves to loopback.
    """
    import psutil

    for interface, addresses in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def redirect_output(log_file: Path) -> None:
    """Appends what this process and its children print, native code included, to a file."""
    sys.stdout.flush()
    sys.stderr.flush()
    with log_file.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
