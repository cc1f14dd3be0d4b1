"""Which run a folder of checkpoints or exports belongs to.

A run's folder holds a marker file `.run-ID`, and each folder that it claims holds one of the same name. The name
survives a move, but also a copy, so the claim says where the two folders were. A copy finds the original still in its
place.
"""

import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from skyrl_core.config.base import user_path
from skyrl_core.errors import UserError
from skyrl_core.files import write_atomically
from skyrl_core.formats import read_versioned_json
from skyrl_core.storage.run_files import has_exports

FORMAT_VERSION = 1
_MARKERS = ".run-*"


@dataclass(frozen=True)
class _Claim:
    """The content of a marker in a claimed folder: where the run and that folder were."""

    run: str
    folder: str
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class _ClaimedFolder:
    """A folder that a run claims, and how messages and the config call it."""

    marker: Path
    kind: str
    """What it holds, which is also its default name in the run's folder."""
    setting: str
    """The key under `trainer` that puts it elsewhere."""


class Ownership:
    """One run's claims on its folders of checkpoints and exports."""

    def __init__(self, run_dir: Path, *, checkpoints: Path, exports: Path, claims_exports: bool) -> None:
        """Reads the run's id, or draws one. Exports need a claim only where the config names their folder."""
        self._run_dir = run_dir
        self._exports = exports
        self.claims_exports = claims_exports
        name = next((path.name for path in run_dir.glob(_MARKERS)), f".run-{secrets.token_hex(8)}")
        self.run_marker = run_dir / name
        self.checkpoints_marker = checkpoints / name
        self.exports_marker = exports / name
        self._claimed = [_ClaimedFolder(marker=self.checkpoints_marker, kind="checkpoints", setting="ckpt_path")]
        if claims_exports:
            self._claimed.append(_ClaimedFolder(marker=self.exports_marker, kind="exports", setting="export_path"))

    def refuse_to_share_with_original(self, earlier_config: dict[str, Any]) -> None:
        """Raises if the run is a copy of another, and would write to that one's checkpoints or exports."""
        trainer = earlier_config.get("trainer", {})
        if not trainer.get("run_name"):
            return
        earlier_place = user_path(Path(earlier_config["experiments_dir"], trainer["run_name"]))
        for claimed in self._claimed:
            earlier_folder = user_path(trainer.get(claimed.setting) or earlier_place / claimed.kind)
            assumed = _Claim(run=str(earlier_place), folder=str(earlier_folder))
            if original := _find_original(claimed.marker, self._run_dir, assumed):
                raise UserError(
                    f"{claimed.marker.parent} holds another run's {claimed.kind}: "
                    f"{self._run_dir} is a copy of {original}. To fork that run, use resume_mode=from_path with a new "
                    f"trainer.run_name and another trainer.{claimed.setting}."
                )

    def refuse_other_exports(self) -> None:
        """Raises if another run has claimed the folder of exports, and has exported to it."""
        if self._other_markers(self._exports) and has_exports(self._exports):
            raise UserError(f"{self._exports} holds another run's exports. Choose another trainer.export_path.")

    def claim(self) -> None:
        """Writes the markers. Call it while holding the folders' locks."""
        for claimed in self._claimed:
            for other in self._other_markers(claimed.marker.parent):
                other.unlink()  # of a run that never wrote anything there
        self.run_marker.touch()
        for claimed in self._claimed:
            claim = _Claim(run=str(self._run_dir), folder=str(claimed.marker.parent))
            write_atomically(claimed.marker, msgspec.json.encode(claim))

    def _other_markers(self, folder: Path) -> list[Path]:
        return [path for path in folder.glob(_MARKERS) if path.name != self.run_marker.name]


def is_copy_of(run_dir: Path, earlier_place: Path) -> bool:
    """Returns whether the run is still in the place that one of its files remembers, and `run_dir` is another.

    A run that was only moved keeps its uploads. A copy must not write to the original's.
    """
    markers = [earlier_place / marker.name for marker in run_dir.glob(_MARKERS)]
    return any(map(Path.exists, markers)) and not earlier_place.samefile(run_dir)


def _find_original(marker: Path, run_dir: Path, assumed: _Claim) -> Path | None:
    """Returns the run that `run_dir` is a copy of, if the marker's folder is that run's.

    `assumed` stands in for a marker that is missing or empty.
    """
    content = read_versioned_json(marker, FORMAT_VERSION) if marker.exists() else b""
    try:
        claim = msgspec.json.decode(content, type=_Claim) if content else assumed
    except msgspec.DecodeError as error:
        raise UserError(f"{marker} is damaged: {error}") from None
    owner = Path(claim.run)
    is_copy = (owner / marker.name).exists() and not _is_same(owner, run_dir)
    return owner if is_copy and _is_same(Path(claim.folder), marker.parent) else None


def _is_same(one: Path, other: Path) -> bool:
    return one == other or (one.exists() and other.exists() and one.samefile(other))
