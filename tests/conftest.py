import gc
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings

from skyrl_core.ports import reserved_port
from skyrl_core.process import collect_less_often, stop_phoning_home
from tests.support.fork_server import fork_server

stop_phoning_home()
collect_less_often()
os.environ.update(HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")
os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # or torch's idle threads spin on the core that another test needs
os.environ.pop("RAY_ADDRESS", None)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@contextmanager
def empty_hub_cache():
    """Hides this machine's models, with which a test could pass here and fail on a fresh machine."""
    with tempfile.TemporaryDirectory(prefix="skyrl-hub-") as folder, patch.dict(os.environ, HF_HOME=folder):
        for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
            os.environ.pop(name, None)
        yield


def pytest_configure(config):
    """Restores SIGINT, and sets up what xdist's workers share: an empty Hub cache, and one fork server."""
    # A shell's `&` has SIGINT ignored, and the programs that the tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if hasattr(config, "workerinput"):
        return
    stack = ExitStack()
    config.add_cleanup(stack.close)
    stack.enter_context(empty_hub_cache())
    if not shutil.which("nvidia-smi"):  # a GPU's libraries do not survive a fork
        stack.enter_context(fork_server())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI, a test that lacks something fails instead of skipping, unless that is a GPU."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"Only a test that needs a GPU may skip in CI. {report.longrepr[2]}"
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems():
    gc.freeze()  # or every collection walks torch's and litellm's objects


@pytest.fixture
def reserve_port():
    """A function that returns a port on loopback, which no other test is given until this one ends."""
    with ExitStack() as held:
        yield lambda: held.enter_context(reserved_port("127.0.0.1"))


@pytest.fixture(scope="session")
def tiny_qwen(tmp_path_factory):
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny qwen", "qwen3")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.support.models import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny-llama", "llama")


@pytest.fixture(scope="session")
def tiny_family(tmp_path_factory):
    """A function from one of `tests.support.families.FAMILIES` to its folder, which is written once."""
    from tests.support.families import save_tiny_family

    return cache(lambda name: save_tiny_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def tokenizer():
    from tests.support.models import tiny_tokenizer

    return tiny_tokenizer()


@pytest.fixture(scope="session")
def open_folder():
    """A folder for the nodes' layers. Root's sandboxes run as nobody, to whom pytest's own folders are closed."""
    folder = Path(tempfile.mkdtemp(prefix="skyrl-core-tests-", dir="/tmp"))
    folder.chmod(0o755)
    yield folder
    subprocess.run(["chmod", "-R", "u+rwx", folder], check=True)
    subprocess.run(["rm", "-rf", folder], check=True)


@pytest.fixture(scope="session")
def base_image(tmp_path_factory):
    from tests.support.images import write_base_image

    return write_base_image(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def images(base_image, open_folder, tmp_path_factory):
    """Settings with which `BASE` is the tests' base image. All tests share its store, as all tasks do."""
    from skyrl_core.config.sandbox import Images
    from tests.support.images import BASE

    store = tmp_path_factory.mktemp("store")
    return Images(sources=[f"{BASE}={base_image}"], store_dir=str(store), node_dir=str(open_folder / "node"))
