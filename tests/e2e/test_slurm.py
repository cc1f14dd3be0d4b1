"""`launch` on a real SLURM cluster of two nodes."""

import json
import re
import resource
import sys
from pathlib import Path

import pytest

from entrypoints.launch import main
from skyrl_core.cluster import slurm
from skyrl_core.cluster.chain import read_links
from skyrl_core.cluster.job import plan_job
from skyrl_core.cluster.profile import load_profile
from skyrl_core.config.load import load_config
from tests.support.jobs import ROOT, read_lines, tiny_job, wait_until
from tests.support.slurm import lacking, slurm_cluster

PATIENCE_SEC = 1000
SECRET = "sk-not-for-any-file"
ON_TWO_GPUS = "generator.gpu_memory_utilization=0.8"  # with less, the engine would share the rank's


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if reason := lacking():
        pytest.skip(reason)
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as running:
        yield running


class Chain:
    def __init__(self, cluster, folder, model, capsys):
        self._cluster, self._model, self._capsys = cluster, model, capsys
        self.folder, self.run, self.files = folder, folder / "run", folder / "run/launch"

    def command(self, *arguments, status=0):
        found, printed = main(list(map(str, arguments))), self._capsys.readouterr()
        assert found == status, printed
        return printed.out + printed.err

    def launch(self, *arguments, status=0):
        profile = ["cluster.gpus_per_node=0", "cluster.cpus_per_node=2", "--num_nodes", "2"]
        printed = self.command(*tiny_job(self.folder, self._model), *profile, *arguments, status=status)
        submitted = re.search(r"Submitted ([\d, ]+)\.", printed)
        return submitted[1].split(", ") if submitted else printed

    def ask(self, flag):
        return self.command(flag, "run", "--experiments_dir", self.folder)

    def links(self):
        return json.loads((self.files / "links.json").read_text())["links"]

    def wait_for(self, condition, job_id):
        def is_there():
            ended = self._cluster.job(job_id)["JobState"] not in ("PENDING", "RUNNING")
            assert condition() or not ended, (self.files / f"slurm-{job_id}.log").read_text()
            return condition()

        wait_until(is_there, PATIENCE_SEC)

    def wait_for_end(self):
        wait_until(lambda: not self._cluster.run("squeue", "--noheader"), PATIENCE_SEC)
        wait_until(lambda: not any(self._cluster.processes().values()), 10)


@pytest.fixture
def chain(cluster, tmp_path, tiny_qwen, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PATH", cluster.path)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    before = cluster.unroutable_attempts()
    yield Chain(cluster, tmp_path / "Zoë's $HOME (100%j)", tiny_qwen, capsys)
    cluster.run("scancel", "--me")
    assert len(before) == 2 and cluster.unroutable_attempts() == before, "something asked for an outside address"


@pytest.mark.timeout(2 * PATIENCE_SEC)
def test_an_interrupted_run_is_finished_by_the_next_link(cluster, chain, tmp_path):
    (long_folder := tmp_path / ("t" * 60)).mkdir()
    first, second, spare = chain.launch(
        *("--max_restarts", "2", "--time_limit", "60", "cluster.network_interface=ib0", "cluster.offline=true"),
        f"cluster.environment.TMPDIR={long_folder}",
        f"terminal_bench_config.harbor.extra_body={{api_key:{SECRET}}}",
        "terminal_bench_config.harbor.max_episodes=1",
        "trainer={epochs:2,max_steps:3,ckpt_interval:100,resume_mode:none}",
        "trainer.fully_async.max_staleness_steps=0",
        "generator.num_rollout_workers=1",
        "data.val_data=[]",
    )
    chain.wait_for(lambda: (chain.run / "logs/rollout-0.log").exists(), first)
    assert "in the queue already" in chain.launch(status=2)
    assert re.search(f"{first}  RUNNING n\\[1-2\\]\n{second}  PENDING .*\n{spare}  PENDING", chain.ask("--status"))
    logs = [chain.run / "logs" / name for name in ("learner-0.log", "engine-0.log")]
    chain.wait_for(lambda: all(log.exists() for log in logs), first)
    running = cluster.processes()

    def find(text):
        (found,) = [(node, p) for node, processes in running.items() for p, line in processes.items() if text in line]
        return found

    assert {find("ray::RankActor")[0], find("ray::EngineActor")[0]} == {"n1", "n2"}
    worker = find("ray::WorkerActor")[1]
    soft, hard = worker.rlimit(resource.RLIMIT_NOFILE)
    assert (soft, worker.environ()["RAY_AUTH_MODE"]) == (min(hard, 2**20), "token")
    token = worker.environ()["RAY_AUTH_TOKEN"]
    folders = set(re.findall(r"--temp-dir=([^ ']+)/ray", str([list(p.values()) for p in running.values()])))

    chain.wait_for(lambda: read_lines(chain.run / "metrics.jsonl"), first)
    cluster.run("scancel", "--batch", "--signal=USR1", first)  # as the time limit's notice does
    chain.wait_for_end()
    interrupted, completed = chain.links()
    assert (interrupted["job_id"], interrupted["status"], interrupted["first_step"]) == (first, "interrupted", 0)
    assert (completed["job_id"], completed["status"], completed["last_step"]) == (second, "completed", 3)
    assert 0 < interrupted["last_step"] == completed["first_step"] < 3
    assert f"Resuming after step {interrupted['last_step']}" in (chain.run / "logs/train.log").read_text()
    assert [row["step"] for row in read_lines(chain.run / "metrics.jsonl")] == [1, 2, 3]
    assert json.loads((chain.run / "summary.json").read_text())["status"] == "completed"
    assert [cluster.job(job_id)["JobState"] for job_id in (second, spare)] == ["COMPLETED", "CANCELLED"]
    assert not (chain.files / f"slurm-{spare}.log").exists()
    assert "The chain has ended: the run is complete" in chain.ask("--status")

    assert len(folders) == 2 and not any(Path(folder).exists() for folder in folders)
    assert all((chain.files / f"ray-{first}" / node / "raylet.out").exists() for node in ("n1", "n2"))
    contents = {path: path.read_bytes() for path in chain.run.rglob("*") if path.is_file()}
    assert [path for path, content in contents.items() if SECRET.encode() in content or token.encode() in content] == []


def test_two_failures_without_progress_end_the_chain(cluster, chain):
    ids = chain.launch("--max_restarts", "3", "cluster.network_interface=ib7")
    chain.wait_for_end()
    assert [cluster.job(job_id)["JobState"] for job_id in ids] == ["FAILED", "FAILED", "CANCELLED", "CANCELLED"]
    status = chain.ask("--status")
    assert status.count("n1: cluster.network_interface=ib7 has no IPv4 address; lo, ib0 have") == 2
    assert "two links failed without progress" in status


def submit_probe(folder, name, nodes, *settings, restarts=1):
    """A real job, with a driver that only looks around."""
    secret = f"terminal_bench_config.harbor.extra_body={{api_key:{SECRET}}}"
    config = load_config([f"experiments_dir={folder}", f"trainer.run_name={name}", secret, ON_TWO_GPUS])
    profile = load_profile("slurm", ["cpus_per_node=2", "network_interface=ib0", *settings])
    job = plan_job(config, profile, folder / name / "launch", nodes, restarts)
    job.program = "tests.e2e.probe_job"
    return slurm.submit(job, job.write(config))


def stand_in(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)
    return f"environment.PATH={folder}:$PATH"


def submit_script(folder, name, script, *settings, restarts=0):
    """A real job without Ray. Its driver is this script, in the run's folder, where `end STATUS` writes a summary."""
    (run := folder / name).mkdir()
    prelude = f"""
        case "$*" in *ray.scripts*)
            echo $$ >{run}/ray; cd "$SKYRL_CORE_NODE"; mkdir ray; echo here >ray/ray_current_cluster; exec sleep 900;;
        esac
        cd {run}
        end() {{ echo '{{"status": "'$1'", "reason": "its own word"}}' >partial; mv partial summary.json; }}
        until_there() {{ until [ -e $1 ]; do sleep 0.1; done; }}
    """
    container = ["apptainer.image=train.sif", stand_in(run, "apptainer", prelude + script)]
    return submit_probe(folder, name, 1, *container, *settings, restarts=restarts)


def test_two_jobs_share_an_offline_node_and_each_is_cancelled_alone(cluster, chain, tmp_path):
    on_n2, keys = "directives=[--nodelist=n2]", cluster.folder
    first = submit_probe(
        *(tmp_path, "first", 1, on_n2, "proxy.ssh_host=n1"),
        f"proxy.ssh_options=[-F,/dev/null,-i,{keys}/user_key,-oUserKnownHostsFile={keys}/known_hosts]",
        f"environment={{SSL_CERT_FILE: {keys}/tls.crt, DAYTONA_API_KEY: $SLURM_JOB_ID}}",
        "environment.DAYTONA_API_URL=https://daytona.test:8443/api",
    )
    second = submit_probe(
        *(tmp_path, "second", 1, on_n2, f"apptainer={{image: train.sif, python: {sys.executable}}}"),
        stand_in(tmp_path, "apptainer", 'export CONTAINER="$1 $2 $3"; shift 3; exec "$@"'),
    )
    for name, ids in (("first", first), ("second", second)):
        chain.files = tmp_path / name / "launch"
        chain.wait_for((tmp_path / f"{name}.json").exists, ids[0])
    one, other = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("first", "second"))
    assert one.pop("address") != other["address"]
    assert sorted(one.pop("gpus") + other["gpus"]) == list("0123")
    assert other["container"] == "exec --nv train.sif"
    assert one == {
        "extra_body": {"api_key": SECRET},
        "container": None,
        "daytona": "reached",
        "after the tunnel broke": "reached",
        "without the proxy": "Connection refused",
        "this node": "HTTP/1.1 200 OK",
        "its port on the login node": "HTTP/1.1 502 Bad Gateway",
        "another user": "HTTP/1.1 407 Proxy Authentication Required",
    }

    for name, (running, waiting) in (("first", first), ("second", second)):
        printed = chain.command("--cancel", name, "--experiments_dir", tmp_path)
        assert f"Cancelled {waiting}\n{running} takes a checkpoint" in printed
        wait_until(lambda name=name: not slurm.queued(tmp_path / name / "launch"))
        assert "Ray is still there: True" in (tmp_path / name / f"launch/slurm-{running}.log").read_text()
        assert f"{running}  interrupted" in chain.command("--status", name, "--experiments_dir", tmp_path)
    chain.wait_for_end()


def test_a_node_that_does_not_join_is_named(cluster, chain, tmp_path):
    hanging = stand_in(tmp_path, "apptainer", "exec sleep 600")
    submit_probe(tmp_path, "late", 1, "directives=[--nodelist=n2]", "join_sec=1", "apptainer.image=train.sif", hanging)
    submit_probe(tmp_path, "bare", 1, "modules=[no/such]")
    chain.wait_for_end()
    assert "n2 did not join Ray within cluster.join_sec=1" in chain.command("--status", tmp_path / "late")
    assert "module load no/such failed" in chain.command("--status", tmp_path / "bare")


def test_a_link_ends_as_its_run_did(cluster, chain, tmp_path):
    jobs = {
        "publishing": ("trap 'touch cut' USR1; end completed; touch ready; until_there published; kill -9 $$", 1),
        "deaf": ("trap '' USR1; touch ready; until_there never", 0, "checkpoint_before_sec=1"),
        "failing": ("[ -e ready ] && exit 2; end failed; touch ready; exit 1", 2),
        "rayless": ("trap 'end interrupted; exit 130' USR1; touch ready; kill $(cat ray); until_there never", 0),
    }
    ids = {
        name: submit_script(tmp_path, name, script, *settings, restarts=restarts)
        for name, (script, restarts, *settings) in jobs.items()
    }
    for name in ("publishing", "deaf"):
        chain.files = tmp_path / name / "launch"
        chain.wait_for((tmp_path / name / "ready").exists, ids[name][0])
        cluster.run("scancel", "--batch", "--signal=USR1", ids[name][0])
    wait_until(lambda: not slurm.queued(tmp_path / "deaf/launch"), PATIENCE_SEC)
    (tmp_path / "publishing/published").touch()
    chain.wait_for_end()
    ends = {name: [(link.status, link.reason) for link in read_links(tmp_path / name / "launch")] for name in jobs}
    assert ends.pop("rayless")[0][1].partition(": ")[2].startswith("Ray ended with status -15")
    assert ends == {
        "publishing": [("completed", "the run is complete")],
        "deaf": [("failed", "the driver was killed before it had ended. Raise cluster.checkpoint_before_sec.")],
        "failing": [("failed", "its own word"), ("failed", "the driver exited with status 2; its log says why")],
    }
    assert not (tmp_path / "publishing/cut").exists()
    assert [cluster.job(ids[name][-1])["JobState"] for name in ("publishing", "failing")] == ["CANCELLED"] * 2


def test_a_job_gets_the_gpus_that_it_uses_and_the_memory_that_goes_with_them(cluster, chain, tmp_path):
    settings = {"part": ["cpus_per_node=null", "gpus_per_node=4"], "whole": ["cpus_per_node=null", "gpus_per_node=0"]}
    granted = {}
    for name, profile in settings.items():
        (job_id,) = submit_script(tmp_path, name, "until_there never", *profile)
        wait_until(lambda job_id=job_id: cluster.job(job_id)["JobState"] == "RUNNING")
        details = cluster.run("scontrol", "--details", "show", "job", job_id)
        granted[name] = re.search(r"NumCPUs=(\d+).* Mem=(\d+) GRES=(gpu:\d)?", details, re.DOTALL).groups()
    assert granted["part"] == ("4", "3600", "gpu:2") and granted["whole"][:2] == ("8", "8000")
    cluster.run("scancel", "--me")
    chain.wait_for_end()


def test_a_preempted_link_is_told_to_stop_while_ray_is_still_there(cluster, chain, tmp_path):
    (job_id,) = submit_probe(tmp_path, "run", 1, "directives=[--nodelist=n2]", restarts=0)
    chain.files = tmp_path / "run/launch"
    chain.wait_for((tmp_path / "run.json").exists, job_id)
    cluster.run("sbatch", "--partition=urgent", "--nodelist=n2", "--exclusive", "--output=/dev/null", "--wrap=true")
    chain.wait_for_end()
    assert [(link.status, link.reason) for link in read_links(chain.files)] == [("interrupted", "received SIGTERM")]
    assert "Ray is still there: True" in (chain.files / f"slurm-{job_id}.log").read_text()


def test_links_that_are_killed_after_their_notice_do_not_end_the_chain(cluster, chain, tmp_path):
    ids = submit_script(tmp_path, "run", "trap 'touch told' USR1; touch $SLURM_JOB_ID; until_there never", restarts=2)
    chain.files = tmp_path / "run/launch"
    for job_id in ids:
        chain.wait_for((tmp_path / "run" / job_id).exists, job_id)
        cluster.run("scancel", "--signal=TERM", job_id)  # to its steps, as at the start of a grace time
        chain.wait_for((tmp_path / "run/told").exists, job_id)
        (tmp_path / "run/told").unlink()
        cluster.run("scancel", "--signal=KILL", "--full", job_id)
    chain.wait_for_end()
    assert [link.status for link in read_links(chain.files)] == ["interrupted"] * 3


def test_the_profile_wins_over_the_variables_of_sbatch(cluster, chain, tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_TIMELIMIT", "5")
    monkeypatch.setenv("SBATCH_ACCOUNT", "usual")
    job = cluster.job(*submit_script(tmp_path, "run", "", "directives=[--begin=now+900]"))
    assert (job["TimeLimit"], job["Account"]) == ("12:00:00", "usual")


def test_cancelling_one_link_does_not_start_the_next_early(cluster, chain, tmp_path):
    first, second, third = submit_script(
        tmp_path, "run", "until_there never", "directives=[--begin=now+900]", restarts=2
    )
    cluster.run("scancel", second)
    assert f"afterany:{first}(unfulfilled)" in cluster.job(third)["Dependency"]


def test_a_tinker_server_is_launched_reached_from_another_node_and_cancelled(cluster, chain, tiny_qwen, monkeypatch):
    monkeypatch.setenv("SKYRL_CORE_API_KEYS", f"ada={(key := 'tml-' + 'a' * 20)}")
    place = ["--job_name", "run", "--experiments_dir", chain.folder, "--model_path", tiny_qwen]
    profile = ["cluster.gpus_per_node=0", "cluster.cpus_per_node=2", "cluster.directives=[--nodelist=n2]"]
    printed = chain.command("--serve", *place, *profile, "server={host:10.77.0.2,port:0}")
    chain.wait_for((chain.run / "endpoint.json").exists, re.search(r"Submitted (\d+)", printed)[1])
    url = re.search(r"Serving at (\S+)", chain.ask("--status"))[1]
    program = """import sys, tinker
client = tinker.ServiceClient().create_lora_training_client(sys.argv[1]).result()
sampler, params = client.save_weights_and_get_sampling_client().result(), tinker.SamplingParams(max_tokens=3, stop=[])
print(len(sampler.sample(tinker.ModelInput.from_ints([1]), 1, params).result().sequences[0].tokens))"""
    on_n1 = ["nsenter", f"--target={cluster.init.pid}", "--net", "env", f"TINKER_BASE_URL={url}", "TINKER_TELEMETRY=0"]
    assert cluster.run(*on_n1, f"TINKER_API_KEY={key}", sys.executable, "-c", program, tiny_qwen) == "3"
    chain.ask("--cancel")
    chain.wait_for_end()
    assert [link["status"] for link in chain.links()] == ["interrupted"]
