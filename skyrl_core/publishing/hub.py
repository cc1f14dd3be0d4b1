"""A repository on the Hugging Face Hub. What it holds is judged by its own listing, and never by a reply to a write."""

from collections.abc import Callable, Mapping
from json import JSONDecodeError
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, constants, get_session
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import parse_ratelimit_headers
from huggingface_hub.utils.sha import git_hash

from skyrl_core.errors import RunError, UserError
from skyrl_core.publishing.credentials import has_hub_token
from skyrl_core.publishing.retrying import with_retries

CARD = "README.md"
_TIMEOUT = httpx2.Timeout(300, connect=10)  # the client has none


class HubRepo:
    def __init__(self, repo_id: str, kind: str, *, private: bool, revision: str = "main") -> None:
        """Creates the repository and the branch, where they are missing."""
        if constants.is_offline_mode():
            raise UserError("HF_HUB_OFFLINE is set")
        if not has_hub_token():
            raise UserError("there is no Hugging Face token; set HF_TOKEN, or run `hf auth login`")
        self._api, self._id, self._kind, self._revision = HfApi(), repo_id, kind, revision
        self.url = repo_url(repo_id, kind, revision)
        self._ask(lambda: self._open(private))

    def files(self) -> dict[str, RepoFile]:
        return self._ask(self._list)

    def put(
        self, files: Mapping[str, Path], card: str, message: str, replaces: Callable[[str], bool] = lambda _: False
    ) -> bool:
        """One commit of what differs, or none. `replaces` picks other files to delete. Returns if it committed."""
        wanted = [CommitOperationAdd(name, path) for name, path in files.items()]
        differed = False

        def commit() -> None:
            nonlocal differed
            held = self._list()
            changes: list = [
                CommitOperationAdd(file.path_in_repo, file.path_or_fileobj)
                for file in wanted
                if not _is_same(file, held.get(file.path_in_repo))
            ]
            changes += [CommitOperationDelete(name) for name in held if name not in files and replaces(name)]
            if not changes and CARD in held:  # its owner may have edited the card
                return
            differed = True
            changes.append(CommitOperationAdd(CARD, card.encode()))
            self._api.create_commit(
                self._id, changes, commit_message=message, repo_type=self._kind, revision=self._revision
            )

        self._ask(commit)
        if not differed:
            return False
        held = self.files()
        if missing := [file.path_in_repo for file in wanted if not _is_same(file, held.get(file.path_in_repo))]:
            raise RunError(f"{self.url} accepted the commit, but does not hold {missing[0]} as it was sent")
        return True

    def _open(self, private: bool) -> None:
        self._api.create_repo(self._id, repo_type=self._kind, private=private, exist_ok=True)
        if private and not self._api.repo_info(self._id, repo_type=self._kind, timeout=_TIMEOUT.read).private:
            raise UserError(f"{self.url} is public, and the config asks for a private repository")
        if self._revision != "main":
            self._api.create_branch(self._id, branch=self._revision, repo_type=self._kind, exist_ok=True)

    def _list(self) -> dict[str, RepoFile]:
        tree = self._api.list_repo_tree(self._id, recursive=True, repo_type=self._kind, revision=self._revision)
        return {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}

    def _ask[T](self, exchange: Callable[[], T]) -> T:
        def with_timeout() -> T:
            get_session().timeout = _TIMEOUT
            return exchange()

        try:
            return with_retries(with_timeout, _least_wait)
        except Exception as error:
            cause = _network_cause(error)
            if isinstance(cause, HfHubHTTPError):
                status, said = cause.response.status_code, cause.server_message or cause.response.reason_phrase
                if status in (401, 403):
                    raise UserError(f"the token may not write to {self.url} ({status}: {said})") from error
                raise RunError(f"{self.url} answered {status}: {said}") from error
            if cause:
                raise RunError(f"{self.url} cannot be reached: {cause or type(cause).__name__}") from error
            raise


def repo_url(repo_id: str, kind: str, revision: str = "main") -> str:
    url = f"{constants.ENDPOINT}/{'datasets/' * (kind == 'dataset')}{repo_id}"
    return url if revision == "main" else f"{url}/tree/{revision}"


def _is_same(local: CommitOperationAdd, held: RepoFile | None) -> bool:
    if held is None or held.size != local.upload_info.size:
        return False
    if held.lfs:
        return held.lfs.sha256 == local.upload_info.sha256.hex()
    with local.as_file() as file:
        return held.blob_id == git_hash(file.read(), "sha256" if len(held.blob_id) == 64 else "sha1")


def _network_cause(error: BaseException | None) -> BaseException | None:
    """The client wraps the failure of a large file's transfer. Its Xet transport raises built-in errors."""
    while error and not isinstance(error, httpx2.HTTPError | ConnectionError | TimeoutError):
        error = error.__cause__
    return error


def _least_wait(error: Exception) -> float | None:
    cause = _network_cause(error)
    if not isinstance(cause, HfHubHTTPError):
        # The client reads the card validator's answer as JSON before it looks at the status.
        return 0 if cause or isinstance(error, JSONDecodeError) else None
    status, headers = cause.response.status_code, cause.response.headers
    if status == 429 and (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds
    after = headers.get("retry-after", "")
    return (int(after) if after.isdigit() else 0) if status in (408, 429) or status >= 500 else None
