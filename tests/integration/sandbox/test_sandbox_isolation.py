"""What commands can see, and the limits on what they can use."""

import asyncio
import random
import socket
from pathlib import Path

import pytest

from environments.sandbox import provisioning, runtime
from environments.sandbox.errors import SandboxError, SandboxKilledError


async def test_a_server_on_the_hosts_loopback_is_out_of_reach(env):
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
        result = await env.exec(f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")
    assert "Connection refused" in result.stderr


async def test_the_users_files_and_variables_are_hidden(make_env, root, images, tmp_path, monkeypatch):
    monkeypatch.setenv("SANDBOX_TEST_SECRET", "swordfish")
    env = await make_env()
    assert "swordfish" not in (await env.exec("env; cat /proc/*/environ")).stdout
    hosts_own = ["/usr/local/bin"] if root == "host" else ["/usr/bin/bwrap"]
    for path in (tmp_path, Path(__file__), images.node_dir, "/etc/shadow", "/sys", *hosts_own):
        assert (await env.exec(f"test -e '{path}'")).return_code == 1, path
    assert (await env.exec("find /root /home /tmp /tests -mindepth 1")).stdout == ""
    assert (await env.exec("ls /proc/self/fd")).stdout.split() == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    "command",
    [
        "touch /dev/new",
        "readlink /proc/1/fd/20",
        "mv /logs /moved",
        "unshare --user true",
        "readlink /proc/1/fd/0",
        "readlink /proc/$PPID/fd/1",
    ],
)
async def test_the_supervisor_cannot_be_touched(env, command):
    assert (await env.exec(command)).return_code == 1


@pytest.mark.parametrize(
    "command", ["touch /usr/bin/new", "touch /etc/ld.so.preload", "mv /usr /moved", "mv /lib /moved"]
)
async def test_a_change_to_the_system_is_refused_or_stays_in_its_sandbox(make_env, root, command):
    first = await make_env()
    assert (await first.exec(command)).return_code == (1 if root == "host" else 0)
    second = await make_env()
    assert (await second.exec("ls -d /usr/bin/new /etc/ld.so.preload /moved /lib /usr")).stdout == "/lib\n/usr\n"


@pytest.mark.parametrize("root", ["image"])
@pytest.mark.parametrize("command", ["touch /.sandbox/bin/new", "mv /.sandbox /moved", "rm /.sandbox/bin/tar"])
async def test_the_helpers_cannot_be_touched(env, command):
    assert (await env.exec(command)).return_code == 1


@pytest.mark.parametrize("root", ["image"])
async def test_the_seals_view_of_the_layers_does_not_lead_to_the_host(env):
    script = 'for view; do ls -A "$view/.." "$view/../.."; done'
    listed = (await env.run_script(script, env.changes_dir, env.pristine_dir)).stdout.decode().split()
    assert {"upper", "usr"} <= set(listed) and not {"mounts", "layers", "pristine"} & set(listed)


@pytest.mark.parametrize(
    "command", ["kill -9 -1", "kill -9 0", "rm -rf /*", "chmod 0 / /app", "for n in {1..64}; do kill -$n 1; done"]
)
async def test_the_sandbox_outlives_a_destructive_command(env, command):
    await env.exec(command)
    assert (await env.exec("echo alive | cat")).stdout == "alive\n"


async def test_breaking_the_first_process_is_the_commands_fault(env):
    await env.exec("prlimit --pid 1 --nofile=0:0")
    with pytest.raises(SandboxKilledError):
        await env.exec("true")
    assert not issubclass(SandboxKilledError, SandboxError)


async def test_one_process_cannot_pass_the_memory_limit(make_env):
    env = await make_env(task={"memory_mb": 4096}, override_memory_mb=64)
    assert (await env.exec("dd if=/dev/zero of=/dev/null bs=32M count=1")).return_code == 0
    assert "memory exhausted" in (await env.exec("dd if=/dev/zero of=/dev/null bs=100M count=1")).stderr


async def test_processes_together_cannot_pass_the_memory_limit(make_env):
    env = await make_env(task={"memory_mb": 64})
    hog = "dd if=/dev/zero bs=40M count=1 > >(sleep 600)"  # holds its buffer, since nothing reads
    assert (await env.exec(f"{hog} & {hog} & wait -n", timeout_sec=20)).return_code == 137
    assert (await env.exec("true")).return_code == 0


async def test_the_process_limit_holds_for_each_sandbox(make_env):
    for env in [await make_env(max_processes=20), await make_env(max_processes=20)]:
        result = await env.exec("for n in {1..60}; do setsid -f sleep 600 || break; done; echo $n")
        assert 10 < int(result.stdout) <= 20


@pytest.mark.parametrize(("directory", "limit_mb"), [("/app", 4), ("/tests", 4), ("/logs", 64), ("/dev/shm", 64)])
async def test_the_disk_limit_holds(make_env, directory, limit_mb):
    env = await make_env(task={"storage_mb": 4096}, override_storage_mb=4)
    result = await env.exec(f"head -c 70M /dev/zero > {directory}/big; stat -c %s {directory}/big")
    assert "No space left" in result.stderr
    assert int(result.stdout) == limit_mb * 2**20


async def test_too_many_files_end_the_sandbox(make_env):
    env = await make_env(max_files=200)
    with pytest.raises(SandboxKilledError, match="200 files"):
        await env.exec("touch {1..300}; sleep 20")


async def test_output_is_cut_and_an_endless_writer_ends(make_env):
    env = await make_env(max_output_bytes=100)
    result = await env.exec("seq 100000 >&2; echo done")
    assert (result.stdout, result.return_code) == ("done\n", 0)
    assert result.stderr[100:] == "\n[output cut after 100 bytes]\n"
    assert (await asyncio.wait_for(env.exec("yes"), 30)).return_code == 141


async def test_what_cannot_be_honoured_is_refused(make_env, env):
    with pytest.raises(SandboxError, match="the user bob"):
        await env.exec("true", user="bob")
    with pytest.raises(SandboxError, match="mounted"):
        await make_env(mounts=[{"type": "bind", "source": "/srv", "target": "/data"}])
    with pytest.raises(SandboxError, match="storage_mb"):
        await make_env(override_storage_mb=0)


@pytest.mark.parametrize("root", ["image"])
@pytest.mark.parametrize(
    ("command", "limit"), [("head -c 5M /dev/zero > closed/big", "4 MB"), ("touch closed/{1..300}", "200 files")]
)
async def test_where_memory_cannot_hold_the_changes_the_disk_does(make_env, images, monkeypatch, command, limit):
    monkeypatch.setattr(provisioning, "memory_can_hold_changes", lambda: False)
    work = Path(images.node_dir, "work")
    env = await make_env(override_storage_mb=4, max_files=200)
    await env.exec("rm -r /usr/local")  # before the walks: until a folder is gone, each deletion in it is a file
    monkeypatch.setattr(runtime, "_CHECKS_PER_WALK", 1)
    assert (await env.exec("mkdir /usr/local; mkdir -m 0 closed; sleep 1; ls /usr/local")).stdout == ""
    assert list(work.glob("*/upper/app/closed"))
    assert (await env.run_script('ls "$1/../.."', env.changes_dir)).stdout.split() == [b"upper", b"work"]
    with pytest.raises(SandboxKilledError, match=limit):
        await env.exec(f"{command}; sleep 20")
    await env.stop()
    assert not list(work.iterdir())


async def test_a_sandbox_at_rest_is_not_watched_until_something_runs(make_env, monkeypatch):
    monkeypatch.setattr(runtime, "_WATCH_INTERVAL_SEC", 0.01)
    monkeypatch.setattr(runtime, "_CHECKS_PER_WALK", 10**9)
    env = await make_env(max_files=200)
    checks, measure = [], env._sandbox._measure
    monkeypatch.setattr(env._sandbox, "_measure", lambda *arguments: checks.append(1) or measure(*arguments))
    await asyncio.sleep(0.5)
    assert len(checks) <= 2
    await env.exec("(sleep 0.5; touch /dev/shm/{1..300}) >/dev/null 2>&1 &")
    with pytest.raises(SandboxKilledError, match="200 files"):
        async with asyncio.timeout(60):
            while env.processes() is not None:
                await asyncio.sleep(0.05)


async def test_any_words_reach_a_program_as_they_are(env):
    rng = random.Random(0)
    characters = [*map(chr, range(1, 256)), "日", "😀"]
    words = ["", " ", "\n", "\\", "\x01\x7f", "3 4\n", "é" * 50_000]
    words += ["".join(rng.choices(characters, k=rng.randrange(300))) for _ in range(100)]
    result = await env.run_script(r'printf "%s\0" "$@"', *words)
    assert result.stdout.decode().split("\0") == [*words, ""]
