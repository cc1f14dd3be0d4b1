"""Harbor tasks for tests."""

# Depends on what the model ran, so that rewards differ within a group.
PARITY_VERIFIER = "echo $(( $(cat /app/log 2>/dev/null | cksum | cut -d' ' -f1) / 8 % 2 )) > /logs/verifier/reward.txt"


def write_task(folder, verifier=PARITY_VERIFIER, instruction="Write to the log.", dockerfile="FROM debian\n"):
    files = {
        "instruction.md": instruction,
        "task.toml": 'schema_version = "1.4"\n[agent]\ntimeout_sec = 300\n',
        "environment/Dockerfile": dockerfile,
        "tests/test.sh": f"#!/bin/bash\n{verifier}\n",
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def write_tasks(folder, count):
    for number in range(count):
        write_task(folder / f"task-{number}", instruction=f"Write {folder.name} {number} to the log.")
    return folder
