import gc
import os

import pytest
from hypothesis import settings

from skyrl_core.process import collect_less_often, stop_phoning_home

stop_phoning_home()
collect_less_often()
os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
os.environ.pop("RAY_ADDRESS", None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
SLOW_FILES = {
    "test_checkpoints",
    "test_launch",
    "test_loop",
    "test_nemo_gym",
    "test_planner",
    "test_recipes",
    "test_start_up",
    "test_tasks",
    "test_tool_calls",
    "test_tool_environment",
    "test_trials",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    gc.freeze()  # or every collection walks torch's and litellm's objects
    for item in items:
        if item.path.parent.name in ("sandbox", "publishing") or item.path.stem in SLOW_FILES:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny qwen", "qwen3")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-llama", "llama")


@pytest.fixture(scope="session")
def tokenizer():
    from tests.support.models import tiny_tokenizer

    return tiny_tokenizer()
