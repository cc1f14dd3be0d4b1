"""Which Dockerfiles are honoured, and how the rest are refused."""

import pytest

from environments.sandbox.dockerfile import read_setup, unsupported_reason


async def test_a_simple_dockerfile_is_honoured(make_env):
    dockerfile = """\ufeff# syntax=docker/dockerfile:1
        FROM debian:bookworm-slim
        LABEL purpose=test
        USER root
        WORKDIR /srv
        workdir my work
        ENV GREETING="hello world" \\
            # a comment inside a continuation
            PATH=/opt/bin:$PATH
        COPY files/ ./
        COPY ["a file.txt", "renamed file.txt"]
        COPY *.cfg conf/
        COPY one.cfg sub
        COPY --chmod=755 tool /opt/bin/
        CMD ["bash"]
    """.replace("\n", "\r\n")
    files = {"files/sub/x": "", "a file.txt": "", "one.cfg": "", "two.cfg": "", "tool": "echo $GREETING", "unused": ""}
    env = await make_env({"Dockerfile": dockerfile, **files})
    assert unsupported_reason(env.environment_dir) is None
    assert (await env.exec("pwd; tool; find . -type f | sort")).stdout.splitlines() == [
        "/srv/my work",
        "hello world",
        *("./conf/one.cfg", "./conf/two.cfg", "./renamed file.txt", "./sub/one.cfg", "./sub/x"),
    ]


async def test_the_task_file_overrides_the_dockerfile(make_env):
    env = await make_env({"Dockerfile": "WORKDIR /a\nENV X=1 Y=1"}, task={"workdir": "/b", "env": {"X": "2"}})
    assert (await env.exec("echo $PWD $X $Y")).stdout == "/b 2 1\n"


@pytest.mark.parametrize(
    ("lines", "value"),
    [
        ("ENV X two  words", "two  words"),
        ("ENV X='$HOME' Y=1", "$HOME"),
        (r'ENV X="it\"s ${HOME}"', 'it"s /root'),
        (r"ENV X=a\ b\$HOME", "a b$HOME"),
        ("ENV X=${UNSET:-$HOME}${HOME:+!}${UNSET:+?}", "/root!"),
        ("ARG V=3\nENV X=v$V", "v3"),
        ("ENV X=[$SANDBOX_TEST_SECRET]", "[]"),
    ],
)
def test_quotes_and_variables(write_tree, monkeypatch, lines, value):
    monkeypatch.setenv("SANDBOX_TEST_SECRET", "swordfish")
    assert read_setup(write_tree({"Dockerfile": lines})).env["X"] == value


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("RUN apt-get install \\\n  jq", "line 2: RUN needs an image build"),
        ("ADD file /app/", "ADD"),
        ('ENTRYPOINT ["server"]', "ENTRYPOINT"),
        ("FROM other", "second FROM"),
        ("USER alice", "only user"),
        ("COPY --from=build /x /x", "--from"),
        ("COPY --chown=alice file /x", "--chown"),
        ("COPY <<END /x", "here-document"),
        ("COPY missing /app/", "does not exist"),
        ("COPY ../task.toml /app/", "outside"),
        ("COPY link /app/", "outside"),
        ("COPY file /usr/local/bin/", "read-only"),
        ("COPY rootfs/ /", "/etc is in a read-only"),
        ("COPY file Dockerfile /x", "ends in /"),
        ("COPY file", "a source and a destination"),
        ('ENV X="open', "unclosed quote"),
        ("ENV X", "NAME=VALUE"),
        ("ENV X=${HOME%/}", "substitution"),
        ("WORKDIR", "no argument"),
    ],
)
def test_instructions_that_are_refused(write_tree, line, reason):
    files = {"Dockerfile": f"FROM debian\n{line}\n", "file": "", "rootfs/etc/x": ""}
    task = write_tree({"task.toml": ""} | {f"environment/{name}": text for name, text in files.items()})
    (task / "environment/link").symlink_to(task / "task.toml")
    assert reason in unsupported_reason(task / "environment")


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"environment/docker-compose.yaml": ""}, "docker-compose.yaml"),
        ({"environment/data.csv": ""}, "no Dockerfile"),
        ({"environment/Dockerfile": "COPY . /app", "environment/.dockerignore": ""}, ".dockerignore"),
        ({"task.toml": '[environment]\ndocker_image = "debian"'}, "docker_image"),
        ({"task.toml": '[environment]\nnetwork_mode = "allowlist"'}, "allow-list"),
        ({"task.toml": '[agent]\nuser = "alice"'}, "agent.user"),
    ],
)
def test_tasks_that_are_refused(write_tree, files, reason):
    assert reason in unsupported_reason(write_tree(files) / "environment")
