"""Rows of JSONL, JSON, CSV and parquet files, as people save them, each with the place that it came from."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skyrl_core.config.base import user_path
from skyrl_core.errors import UserError

MOST_TEXT_BYTES = 2**31
SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(.+))?")
_SPLIT = re.compile(r"[/_-](train|validation|valid|val|dev|test)(?:ing|set)?\d*[-_./]", re.IGNORECASE)
_SPLITS = {"train": ["train"], "val": ["validation", "valid", "val", "dev", "test"]}
_NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


@dataclass(frozen=True)
class Row:
    place: str
    values: dict[str, Any]
    """By column names in lower case."""
    fault: str | None = None
    """Why it cannot be read, in which case it has no values."""
    as_written: dict[str, Any] = field(default_factory=dict, compare=False)
    """The values of JSON or parquet by their names as they were, for another program to read."""


def find_files(source: str, split: str) -> list[Path]:
    """Of a file, a folder, `org/name` or `org/name:START_OF_PATHS`. `split` is `train` or `val`."""
    path, hub = user_path(source), _HUB_ID.fullmatch(source)
    if path.is_file():
        return [path]
    if path.is_dir():
        names = [str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()]
        return [path / name for name in _choose(names, split)]
    # `data/trian` is a misspelt path, and must not fetch a stranger's dataset.
    if not hub or user_path(hub[1]).parent.exists() or hub[1].lower().endswith(SUFFIXES):
        raise UserError(f"{path} does not exist")
    from huggingface_hub import snapshot_download

    start = hub[2] or ""
    try:
        folder = Path(snapshot_download(hub[1], repo_type="dataset", allow_patterns=[f"{start}*{s}" for s in SUFFIXES]))
    except Exception as error:  # the client raises its own, its HTTP library's and the system's errors
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"there is no such path, and the Hugging Face Hub gave no such dataset ({cause})") from None
    names = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
    return [folder / name for name in _choose([name for name in names if name.startswith(start)], split, start)]


def _choose(names: list[str], split: str, asked_for: str = "") -> list[str]:
    """Where names tell splits apart, held-out rows must not be trained on."""
    by_split: dict[str, list[str]] = {}
    for name in sorted(names):
        hidden = re.search(r"/(\.|~\$|__MACOSX)", f"/{name}")
        if name.lower().endswith(SUFFIXES) and not hidden and Path(name).name not in _NOT_DATA:
            named = _SPLIT.search(f"/{name}")
            by_split.setdefault(named[1].lower() if named else "", []).append(name)
    if not by_split:
        raise UserError(f"it has no file that ends in {', '.join(SUFFIXES)}")
    wanted = next((name for name in _SPLITS[split] if name in by_split), None)
    remedy = "name the files, or on the Hub their start, as in org/name:data/train"
    if wanted is None and any(name not in asked_for.lower() for name in by_split):
        raise UserError(f"it has no split called {' or '.join(_SPLITS[split])}; to use another, {remedy}")
    chosen = by_split[next(iter(by_split)) if wanted is None else wanted]
    if beside := [name for name in by_split.get("", []) if wanted and _kind(name) == _kind(chosen[0])]:
        raise UserError(f"{beside[0]} is of no split, and {chosen[0]} is; {remedy}")
    if len(kinds := sorted(set(map(_kind, chosen)))) > 1:
        raise UserError(f"it has several sets of files ({', '.join(kinds[:5])}); {remedy}")
    return chosen


def _kind(name: str) -> str:
    return str(Path(name).with_name(f"*{Path(name).suffix}"))


def read_rows(path: Path) -> Iterator[Row]:
    """A bad row is reported, and a file that cannot be read at all raises `UserError`."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise UserError(f"{path} does not end in one of {', '.join(SUFFIXES)}")
    if suffix == ".parquet":
        return _parquet(path)
    return (_csv if suffix in (".csv", ".tsv") else _json)(path, _text(path))


def _row(place: str, value: object) -> Row:
    if not isinstance(value, dict):
        return Row(place, {}, f"it is {type(value).__name__}, and not an object")
    values = {str(name).strip().lower(): cell for name, cell in value.items()}
    if len(values) < len(value):
        return Row(place, {}, "two of its columns have the same name")
    return Row(place, values, as_written=value)


def _text(path: Path) -> str:
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise UserError(f"{path} is larger than {MOST_TEXT_BYTES // 2**30} GiB; split it, or use parquet")
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:  # a guess could silently train on the wrong letters
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8; save the file as UTF-8") from None
    if "\0" in text:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _json(path: Path, text: str) -> Iterator[Row]:
    """One list, or objects one after another, whatever the suffix says."""
    decoder, space = json.JSONDecoder(), re.compile(r"[\s\ufeff]*")
    start, line, counted = 0, 1, 0
    while (start := space.match(text, start).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            cause = f"not JSON: {getattr(error, 'msg', 'nested too deeply')}"
            if line == 1 and text.startswith("[", start):
                raise UserError(f"{path}, line {getattr(error, 'lineno', 1)}: {cause}") from None
            yield Row(f"{path}, line {line}", {}, cause)
            start = text.find("\n", start) + 1 or len(text)
            continue
        if isinstance(value, list) and not text[:counted].strip() and not text[start:].strip():
            yield from (_row(f"{path}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield _row(f"{path}, line {line}", value)


def _csv(path: Path, text: str) -> Iterator[Row]:
    """The header alone decides the delimiter, since prompts are full of commas."""
    csv.field_size_limit(MOST_TEXT_BYTES - 1)
    first = text.lstrip("\n ").partition("\n")[0]
    declared = re.fullmatch(r"sep=(.)", first, re.IGNORECASE)  # Excel's
    usual = "\t,;" if path.suffix.lower() == ".tsv" else ",;\t"
    delimiter = declared[1] if declared else max(usual, key=first.count)
    reader = csv.reader(io.StringIO(text.replace(first, "", 1) if declared else text), delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"{path}, line {line}", reader.line_num + 1
            if not any(cell.strip() for cell in cells):
                continue
            if not header:
                header = [cell.strip().lower() for cell in cells]
                width = max(number for number, name in enumerate(header, 1) if name)
                if repeated := [name for name in header if name and header.count(name) > 1]:
                    raise UserError(f"{place}: two columns are called {repeated[0]}")
            elif any(cell.strip() for cell in cells[width:]):
                yield Row(place, {}, f"it has more cells than the header; quote those with a {delimiter!r} in them")
            else:
                yield Row(place, {name: cell for name, cell in zip(header, cells, strict=False) if name})
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: a quotation mark is out of place or never closed ({error})") from None


def _parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
        yield from (_row(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole parquet file: {error}") from None
