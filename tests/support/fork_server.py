"""Imports torch, transformers, vLLM and Harbor once for all the processes of a test session's jobs.

A job has about six processes, and each takes longer to import these than to train a tiny model. So a driver, a Ray
worker or a vLLM process hands its arguments, variables and descriptors to this server as it starts (see
`warm_start/hand_over.py`), and runs in a fork. Ray, vLLM and the job know nothing of it, and the job's own
fork server, which would import everything again, is switched off.

A fork cannot show what goes wrong during imports, or in their order. Tests of that start their jobs with `cold()`.

usage: fork_server.py FOLDER    (it serves until its input closes)
"""

import gc
import os
import pickle
import runpy
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import setproctitle

from skyrl_core.runtime.forks import SWITCH
from tests.support.warm_start import hand_over
from tests.support.warm_start.hand_over import MAX_DESCRIPTOR, SERVER_VARIABLE

ROOT = Path(__file__).parents[2]
HOOK = Path(hand_over.__file__).parent

# The libraries read these as they are imported, so a process with other values cannot be a fork.
_READ_ON_IMPORT = ("HF_", "HUGGING", "TRANSFORMERS_", "LITELLM_", "HARBOR_")
_PRELOADED = (Path(__file__).parent / "fork_server_modules.txt").read_text().split()


@contextmanager
def fork_server():
    """Serves the processes that are started meanwhile. It imports nothing until the first of them asks."""
    with tempfile.TemporaryDirectory(prefix="skyrl-forks-", dir="/tmp") as folder:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"{folder}/socket")
            listener.listen(64)
            command = [sys.executable, "-X", "utf8", "-m", __name__, folder, str(listener.fileno())]
            server = subprocess.Popen(
                command, cwd=ROOT, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], start_new_session=True
            )
        with server, patch.dict(os.environ, {SERVER_VARIABLE: folder, SWITCH: "0"} | python_path()):
            yield


COLD_PYTHON = [sys.executable, "-X", "cold"]
"""An option that the client does not know keeps a command in its own process. Its descendants are still forked."""


def python_path(*folders):
    """Returns a PYTHONPATH of these folders, with which processes are still forked."""
    return {"PYTHONPATH": os.pathsep.join(map(str, [*folders, HOOK]))}


def cold(variables=None):
    """Returns the variables with which a job starts as a user's does, and imports everything itself."""
    return {name: value for name, value in (variables or os.environ).items() if name not in (SERVER_VARIABLE, SWITCH)}


def fork_of(pid):
    """Returns the id of the fork that does this process's work, or None."""
    with suppress(KeyError, FileNotFoundError):
        return int(os.readlink(f"{os.environ[SERVER_VARIABLE]}/{pid}"))
    return None


class Server:
    def __init__(self, folder, listening):
        self._folder = Path(folder)
        self._variables = _read_on_import(os.environ)
        self._set_by_imports = None
        # A fork needs the low numbers for its client's descriptors.
        while os.open(os.devnull, os.O_RDONLY) < MAX_DESCRIPTOR:
            pass
        self._listener = socket.socket(fileno=os.dup(listening))
        self._selector = selectors.PollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._selector.register(sys.stdin, selectors.EVENT_READ)
        self._forks = {}

    def serve(self):
        """Returns the arguments to run in a fork, and None in the server once its input has closed."""
        while True:
            (key, _), *_ = self._selector.select()
            if key.fileobj is sys.stdin:
                for pid in self._forks:
                    os.kill(pid, signal.SIGKILL)
                return None
            if key.fileobj is not self._listener:
                self._end(key.data)
            elif arguments := self._accept():
                return arguments

    def _accept(self):
        client, _ = self._listener.accept()
        message, descriptors, _, _ = socket.recv_fds(client, 2**20, MAX_DESCRIPTOR)
        request = pickle.loads(message) if message else None
        pid = 0
        if request and self._can_fork(request):
            self._preload()
            if not (pid := os.fork()):
                client.close()
                self._become(request, descriptors)
                return request["arguments"]
            link = self._folder / str(request["pid"])
            link.symlink_to(str(pid))
            self._forks[pid] = (client, os.pidfd_open(pid), link)
            for source in self._forks[pid][:2]:
                self._selector.register(source, selectors.EVENT_READ, pid)
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(OSError):
            client.send(b"%d" % pid)
        if not pid:
            client.close()
        return None

    def _can_fork(self, request):
        """A job's actors only inherit these variables, so the server's stay in force for them: the Hub is offline."""
        is_command = request["arguments"][0] == "-m"
        alike = not is_command or _read_on_import(request["variables"]) == self._variables
        return alike and request["namespaces"] == hand_over.namespaces()

    def _end(self, pid):
        """Tells the client how its fork has ended, or kills the fork of a client that has gone."""
        client, pidfd, link = self._forks.pop(pid)
        os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        link.unlink()
        with suppress(OSError):
            client.send(b"%d" % status)
        self._selector.unregister(client)
        self._selector.unregister(pidfd)
        client.close()
        os.close(pidfd)

    def _preload(self):
        """Imports the libraries. It must compute nothing, because a fork loses torch's threads."""
        if self._set_by_imports is not None:
            return
        from skyrl_core.inference import cpu

        os.environ.update(cpu.ENVIRONMENT)
        before = dict(os.environ)
        gc.disable()
        sys.modules["ray"] = None  # vLLM would import it, and it reads a cluster's variables as it is imported
        for module in _PRELOADED:
            import_module(module)
        del sys.modules["ray"]
        gc.freeze()  # or each fork's collections would walk, and so copy, all of these objects
        gc.enable()
        self._set_by_imports = dict(os.environ.items() - before.items())

    def _become(self, request, descriptors):
        """Gives this fork what its client inherited."""
        os.setsid()
        self._listener.close()
        for client, pidfd, _ in self._forks.values():
            client.close()
            os.close(pidfd)
        os.closerange(0, MAX_DESCRIPTOR + 1)
        for received, number in zip(descriptors, request["descriptors"], strict=True):
            os.dup2(received, number)
            os.close(received)
        network = f"/proc/{request['pid']}/ns/net"
        if os.readlink(network) != os.readlink("/proc/self/ns/net"):
            with open(network) as namespace:
                os.setns(namespace)
        os.chdir(request["directory"])
        # vLLM's library finds the title's place through the variables, so it must look now. That would disable Ray's.
        if not request["arguments"][0].endswith("default_worker.py"):
            setproctitle.getproctitle()
        os.environ.clear()
        os.environ.update(self._set_by_imports | request["variables"])
        for number in request["ignored"]:
            signal.signal(number, signal.SIG_IGN)
        sys.path[:] = request["path"]
        _forget_the_server()


def _read_on_import(variables):
    return {name: value for name, value in variables.items() if name.startswith(_READ_ON_IMPORT)}


def _forget_the_server():
    """Renews what Python and the libraries noted of the server's process."""
    import multiprocessing.process

    import numpy
    import torch

    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
    tempfile.tempdir = None
    multiprocessing.process.ORIGINAL_DIR = os.getcwd()
    numpy.random.seed()
    torch.seed()
    if threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    # The client's own sitecustomize may do more than hand over.
    hand_over.is_fork = True
    sys.modules["hand_over"] = hand_over
    sys.modules.pop("sitecustomize", None)
    import_module("sitecustomize")


def run(arguments):
    """Runs a program as `python ARGUMENTS` would."""
    match arguments:
        case ["-m", module, *rest]:
            sys.argv[1:] = rest
            sys.path.insert(0, os.getcwd())
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv[:] = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case [script, *_]:
            sys.argv[:] = arguments
            sys.path.insert(0, os.path.dirname(script))
            runpy.run_path(script, run_name="__main__")


if __name__ == "__main__" and (program := Server(sys.argv[1], int(sys.argv[2])).serve()):
    run(program)
