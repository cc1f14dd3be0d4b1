"""What each link of a chain did, and whether another should run. Links run one at a time, so they need no lock."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from skyrl_core.errors import UserError
from skyrl_core.files import write_atomically
from skyrl_core.formats import read_versioned_json

FORMAT_VERSION = 1


@dataclass
class Link:
    job_id: str
    first_step: int
    last_step: int
    """Both are those of the newest checkpoint."""
    status: str = "failed"
    """As in summary.json. A link that is killed cannot write its end, so this is what it starts with."""
    reason: str = "it was killed, or lost its node"


def read_links(folder: Path) -> list[Link]:
    if not (path := folder / "links.json").exists():
        return []
    content = read_versioned_json(path, FORMAT_VERSION)
    try:
        return [Link(**link) for link in json.loads(content)["links"]]
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is damaged: {error}") from None


def write_links(folder: Path, links: list[Link]) -> None:
    content = {"format_version": FORMAT_VERSION, "links": [asdict(link) for link in links]}
    write_atomically(folder / "links.json", f"{json.dumps(content, indent=2)}\n".encode())


def reason_to_stop(links: list[Link]) -> str | None:
    failures = 0
    for link in links:
        if link.status == "completed":
            return link.reason
        failures = 0 if link.last_step > link.first_step else failures + (link.status == "failed")
    return "two links failed without progress" if failures >= 2 else None
