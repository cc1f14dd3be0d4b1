"""What `launch` writes for Kubernetes, against KubeRay's schema and Kubernetes' own."""

from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import yaml

from entrypoints.launch import main

pytestmark = pytest.mark.slow
SCHEMA = yaml.safe_load(Path(__file__).with_name("rayjob_schema.yaml").read_text())
EVERYTHING = [
    *("+recipe=terminal_bench_56gpu", "--max_restarts", "2", "--time_limit", "1-0", "cluster.namespace=team"),
    *("cluster.secrets=[keys]", "cluster.environment.NCCL_DEBUG=1", "cluster.pod.nodeSelector.gpu=h100"),
    "terminal_bench_config.harbor.extra_body={api_key:abc}",
]


def written(folder, arguments):
    place = ["--job_name", "run", "--experiments_dir", str(folder), "cluster.build=false", "cluster.image=image:1"]
    assert main(["--cluster", "kubernetes", "--dry_run", *place, *arguments]) == 0
    return list(yaml.safe_load_all((folder / "run/dry_run/rayjob.yaml").read_text()))


def validate(config_map, ray_job):
    jsonschema.validate(ray_job, SCHEMA)
    cluster = ray_job["spec"]["rayClusterSpec"]
    templates = [group["template"] for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]]
    pods = [{"apiVersion": "v1", "kind": "Pod", **pod} for pod in [*templates, ray_job["spec"]["submitterPodTemplate"]]]
    for thing in [config_map, config_map | {"metadata": ray_job["metadata"]}, *pods]:
        kubernetes_validate.validate(thing, "1.33", strict=True)


@pytest.mark.parametrize("arguments", [[], EVERYTHING])
def test_the_objects_are_valid(tmp_path, arguments):
    validate(*written(tmp_path, arguments))


def test_the_schemas_refuse_what_a_cluster_would(tmp_path):
    config_map, ray_job = written(tmp_path, ["cluster.pod.nodeSelecter.gpu=h100"])
    with pytest.raises(kubernetes_validate.ValidationError, match="nodeSelecter"):
        validate(config_map, ray_job)
    ray_job["spec"]["rayClusterSpec"]["headGroupSpec"]["rayStartParams"]["num-gpus"] = 4
    with pytest.raises(jsonschema.ValidationError, match="4 is not of type 'string'"):
        validate(config_map, ray_job)
