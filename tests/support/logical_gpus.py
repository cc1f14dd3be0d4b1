"""Starts the real fleet of a GPU recipe on a real Ray, whose nodes count GPUs that are not there.

It prints where each actor is, as JSON. An actor's process only reports its node and its variables.

usage: python -m tests.support.logical_gpus FOLDER 8|56    (it reads the model's description from model.pickle)
"""

import asyncio
import json
import os
import pickle
import sys
from pathlib import Path

from skyrl_core.runtime.ray_cluster import ray_cluster
from tests.support.configs import quick_config

COLOCATED = [
    "trainer.placement.colocate_all=true",
    "generator={num_inference_engines:2,inference_engine_tensor_parallel_size:2}",
]
NODES = {"8": [8], "56": [4] * 14}
STARTED_OF_56 = {*(f"learner-{rank}" for rank in range(8)), "engine-0", "engine-47"}


class Reporter:
    def __init__(self, process):
        self._node = process.node_id()

    async def report(self):
        """Without a coroutine, Ray would start a thread for each call that a concurrent actor may take."""
        return self._node, os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("PYTORCH_ALLOC_CONF")


class Handle:
    """Answers the fleet's calls from what Ray has given the actor. Without a process, it knows only its bundle."""

    def __init__(self, place, actor):
        self._place = place
        self._actor = actor
        self.seen = {}

    async def call(self, method, arguments, keywords, abortable=False):
        import ray

        if self._actor and not self.seen:
            node, gpus, allocator = await self._actor.call("report", (), {})
            self.seen = {"node": node, "gpus": gpus, "allocator": allocator}
        elif self._place and not self.seen:
            table = ray.util.placement_group_table(self._place.placement_group)
            self.seen = {"node": table["bundles_to_node_id"][self._place.placement_group_bundle_index]}
        if method == "start" and len(arguments) == 1:
            self.seen["shares"] = arguments[0]
        return {"visible_gpu": self.seen.get("gpus"), "open_rendezvous": ("", 0)}.get(method, 0)

    def send(self, *_):
        pass

    def kill(self):
        if self._actor:
            self._actor.kill()


async def place(backend, model, run_folder, overrides, has_process=lambda name: True):
    from skyrl_core.placement.layout import plan_layout
    from skyrl_core.runtime.fleet import Fleet

    handles = {}

    def spawn(options, *_):
        name = options.log_file.stem
        is_real = options.place and has_process(name)
        handles[name] = Handle(options.place, type(backend).spawn(backend, options, Reporter) if is_real else None)
        return handles[name]

    backend.spawn = spawn
    config = quick_config([f"trainer.policy.model.path={model.folder}", "data.train_data=[.]", *overrides])
    fleet = Fleet(backend, config, model, plan_layout(config, nodes_of_the_cluster(), model), run_folder)
    await fleet.start()
    await fleet.close()
    return {name: handle.seen for name, handle in handles.items() if handle.seen}


def nodes_of_the_cluster():
    import ray

    from skyrl_core.placement.layout import Node

    return [Node(64, int(node["Resources"].get("GPU", 0)), 2**40) for node in ray.nodes() if node["Alive"]]


def add_node(gpus):
    """Starts another raylet on loopback. It ends with the private cluster, whose token it has."""
    import ray
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    head = ray._private.worker._global_node
    parameters = RayParams(
        gcs_address=head.gcs_address,
        node_ip_address=head.node_ip_address,
        temp_dir=head.get_temp_dir_path(),
        num_cpus=1,
        num_gpus=gpus,
        object_store_memory=80 * 2**20,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        include_log_monitor=False,
    )
    parameters.dashboard_agent_listen_port = None
    return Node(parameters, head=False, shutdown_at_exit=False, spawn_reaper=False)


def main(folder, gpus):
    model = pickle.loads((folder / "model.pickle").read_bytes())
    with ray_cluster() as backend:

        def placed(*overrides, **options):
            return asyncio.run(
                place(backend, model, folder, [f"+recipe=terminal_bench_{gpus}gpu", *overrides], **options)
            )

        _nodes = [add_node(size) for size in NODES[gpus]]
        if gpus == "8":
            found = {"8": placed(), "colocated": placed(*COLOCATED)}
        else:
            found = {"56": placed(has_process=lambda name: name in STARTED_OF_56)}
    print(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
