"""Serves NeMo Gym's weather example on loopback. scripts/nemo_gym runs this with Gym's Python.

Each server is started as Gym's own launcher would start it, which spares us its Ray and an environment for each.
"""

import argparse
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

PACKAGES = Path(sysconfig.get_path("purelib"))
HOST, EXAMPLE, START_SEC = "127.0.0.1", "example_single_tool_call", 300
HEAD = "from nemo_gym.server_utils import HeadServer; HeadServer.run_webserver()[1].join()"


def servers(policy_port):
    """By name: its role, its implementation and its settings."""
    model = {
        "base_url": f"http://{HOST}:{policy_port}/v1",
        "api_key": "not-read",
        "model": "policy",
        "return_token_id_information": False,
        "uses_reasoning_parser": True,
    }
    agent = {
        "resources_server": {"type": "resources_servers", "name": EXAMPLE},
        "model_server": {"type": "responses_api_models", "name": "policy_model"},
        "max_steps": 8,
    }
    return {
        EXAMPLE: ("resources_servers", EXAMPLE, {"domain": "agent"}),
        "policy_model": ("responses_api_models", "vllm_model", model),
        f"{EXAMPLE}_simple_agent": ("responses_api_agents", "simple_agent", agent),
    }


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex((HOST, port))


@contextmanager
def reserved(port):
    """Yields the port, or a free one for 0, and holds it so that only a server which is told it can listen there.

    Gym's servers take many seconds to bind theirs, in which Linux could give a released port to another program.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, port))
        yield holder.getsockname()[1]


def serve(head_port, policy_port):
    config = {"dry_run": False, "head_server": {"host": HOST, "port": head_port}}
    commands, ports = {"head": ["-c", HEAD]}, [head_port]
    with ExitStack() as running:
        running.enter_context(reserved(head_port))
        for name, (role, implementation, settings) in servers(policy_port).items():
            ports.append(running.enter_context(reserved(0)))
            config[name] = {
                role: {implementation: settings | {"entrypoint": "app.py", "host": HOST, "port": ports[-1]}}
            }
            commands[name] = [PACKAGES / role / implementation / "app.py"]
        folder, processes = running.enter_context(tempfile.TemporaryDirectory()), {}
        for name, command in commands.items():
            variables = os.environ | {"NEMO_GYM_CONFIG_PATH": name, "NEMO_GYM_CONFIG_DICT": json.dumps(config)}
            processes[name] = running.enter_context(
                subprocess.Popen([sys.executable, *command], env=variables, cwd=folder)
            )
            running.callback(processes[name].kill)
        deadline = time.monotonic() + START_SEC
        while not (ended := [name for name, process in processes.items() if process.poll() is not None]):
            if deadline and all(map(is_listening, ports)):
                deadline = None
                print(f"Gym is ready: nemo_gym.head_url=http://{HOST}:{head_port}", flush=True)
            elif deadline and time.monotonic() > deadline:
                sys.exit(f"Gym's servers did not start in {START_SEC} s")
            time.sleep(0.5)
        sys.exit(f"Gym's server {ended[0]} has ended")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/nemo_gym", description=__doc__.partition(". ")[0])
    parser.add_argument("--head-port", type=int, default=11000)
    parser.add_argument("--policy-port", type=int, default=11001, help="the run's nemo_gym.policy_port")
    parser.add_argument("--rows", help="copy the example's rows to this file")
    arguments = parser.parse_args()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(0))
    if arguments.rows:
        shutil.copyfile(PACKAGES / "resources_servers" / EXAMPLE / "data/example.jsonl", arguments.rows)
    serve(arguments.head_port, arguments.policy_port)
