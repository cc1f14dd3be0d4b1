"""Imports some modules, and then forks a process for each launcher that asks. It serves until its input closes.

usage: python -m skyrl_core.runtime.forks.server LISTENING_DESCRIPTOR LAUNCHER MODULE ...

It computes nothing and starts no thread, since a fork has only the thread that made it.
"""

import fcntl
import marshal
import multiprocessing
import os
import resource
import runpy
import selectors
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from skyrl_core.process import collect_less_often, import_for_good
from skyrl_core.runtime.forks.launcher import DESCRIPTORS, MESSAGE_BYTES, Request

_POLL_SEC = 0.2
# The libraries read these as they are loaded, so a process that needs other values cannot be a fork.
_READ_ON_IMPORT = ("GOMP_", "OMP_", "KMP_", "MKL_", "HF_", "TRANSFORMERS_")
_THREADS = "OMP_NUM_THREADS"


class Server:
    """The parent of the forks. It tells a launcher how its fork has ended, and kills a fork whose launcher has gone."""

    def __init__(self, listening: int) -> None:
        self._listener = socket.socket(fileno=fcntl.fcntl(listening, fcntl.F_DUPFD_CLOEXEC, DESCRIPTORS))
        os.close(listening)
        # A fork needs the low numbers for its launcher's descriptors, so nothing else may take them.
        while os.open(os.devnull, os.O_RDONLY) < DESCRIPTORS:
            pass
        self._variables = dict(os.environ)
        self._set_by_imports: dict[str, str] = {}
        self._launchers: dict[int, socket.socket] = {}  # by their fork's process id

    def preload(self, modules: Sequence[str]) -> None:
        """Imports the modules, and notes the variables that they set."""
        collect_less_often()
        import_for_good(*modules)
        if threading.active_count() > 1:
            raise RuntimeError(f"An import has started a thread, so a fork is not safe: {threading.enumerate()}")
        self._set_by_imports = dict(os.environ.items() - self._variables.items())

    def serve(self) -> list[str] | None:
        """Returns in each fork, with the arguments that it is to run, and in the server once its input has closed."""
        while True:
            with selectors.PollSelector() as selector:
                for source in (sys.stdin, self._listener, *self._launchers.values()):
                    selector.register(source, selectors.EVENT_READ)
                readable = [key.fileobj for key, _ in selector.select(_POLL_SEC)]
            for fork, launcher in self._launchers.items():
                if launcher in readable or sys.stdin in readable:
                    os.kill(fork, signal.SIGKILL)
            if sys.stdin in readable:
                return None
            self._report_ended_forks()
            if self._listener in readable and (arguments := self._accept()):
                return arguments

    def _report_ended_forks(self) -> None:
        for fork in list(self._launchers):
            ended, status = os.waitpid(fork, os.WNOHANG)
            if ended:
                with self._launchers.pop(fork) as launcher, suppress(OSError):
                    launcher.send(b"%d" % os.waitstatus_to_exitcode(status))

    def _accept(self) -> list[str] | None:
        launcher, _ = self._listener.accept()
        message, descriptors, _, _ = socket.recv_fds(launcher, MESSAGE_BYTES, DESCRIPTORS)
        request = Request(*marshal.loads(message)) if message else None
        if request and _read_on_import(request.variables) == _read_on_import(self._variables):
            fork = os.fork()
            self._launchers[fork] = launcher
            if not fork:
                self._inherit(request, descriptors)
                return request.arguments
            with suppress(OSError):
                launcher.send(b"%d" % fork)
        else:
            launcher.close()
        for descriptor in descriptors:
            os.close(descriptor)
        return None

    def _inherit(self, request: Request, descriptors: Sequence[int]) -> None:
        """Gives this fork what its launcher has inherited, in place of what the server has."""
        os.setsid()  # Ray ends a worker's whole process group
        for connection in (self._listener, *self._launchers.values()):
            connection.close()
        os.closerange(0, DESCRIPTORS)
        for received, number in zip(descriptors, request.descriptors, strict=True):
            os.dup2(received, number)
            os.close(received)
        os.chdir(request.directory)
        signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked_signals)
        resource.setrlimit(resource.RLIMIT_NOFILE, resource.prlimit(request.launcher, resource.RLIMIT_NOFILE))
        _replace_variables(self._set_by_imports | request.variables)
        paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        sys.path[:] = dict.fromkeys([*paths, *sys.path])
        _renew_libraries()


def _read_on_import(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name.startswith(_READ_ON_IMPORT) and name != _THREADS}


def _replace_variables(variables: Mapping[str, str]) -> None:
    """Leaves equal values where they lie in memory, since that is how Ray and vLLM find a process's title."""
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())


def _renew_libraries() -> None:
    """Renews what Python and the libraries have noted of the server's process."""
    tempfile.tempdir = None
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(int(os.environ.get(_THREADS) or len(os.sched_getaffinity(0))))


def run(arguments: list[str]) -> None:
    """Runs Ray's script, or the code that `multiprocessing` gives after the server's own options."""
    if arguments[0].startswith("-"):
        code, *rest = arguments[arguments.index("-c") + 1 :]
        sys.argv[:] = ["-c", *rest]
        exec(code, {"__name__": "__main__"})
    else:
        sys.argv[:] = arguments
        sys.path.insert(0, os.path.dirname(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


def main(listening: str, launcher: str, *modules: str) -> None:
    """Serves, and in each fork runs the command."""
    server = Server(int(listening))
    server.preload(modules)
    multiprocessing.set_executable(launcher)  # so an engine's own processes are forks too
    if arguments := server.serve():
        run(arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
