"""Uploads a model to the Hub: the large files first, then one commit that changes everything at once."""

import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from moeconv.errors import MoeconvError
from moeconv.progress import Progress
from moeconv.storage.hub import is_hub_id

T = TypeVar("T")
_WAITS = (1, 4, 15, 60, 120)  # seconds before each new attempt; the client also retries some requests by itself
_TIMEOUT = 60  # seconds
_BRANCH_MOVED = 412  # the Hub's status for a commit whose parent is no longer the branch's head


@dataclass(frozen=True)
class RepoContents:
    """What a repository holds at one commit. One that does not exist holds nothing."""

    repo: str
    commit: str | None = None
    sizes: dict[str, int] = field(default_factory=dict)

    def read(self, name: str) -> bytes:
        # In the user's cache, this would leave a snapshot that looks like a broken download.
        with _explained(self.repo), tempfile.TemporaryDirectory() as cache:
            path = _retried(lambda: hub.hf_hub_download(self.repo, name, revision=self.commit, cache_dir=cache))
            return Path(path).read_bytes()

    def at_last_commit_titled(self, title: re.Pattern[str]) -> "RepoContents":
        with _explained(self.repo):
            history = _retried(lambda: hub.HfApi().list_repo_commits(self.repo, revision=self.commit))
            for commit in history:
                if title.fullmatch(commit.title):
                    return _contents(self.repo, commit.commit_id)
        return RepoContents(self.repo)


@dataclass(frozen=True)
class Changes:
    """The part of a commit that depends on what the repository holds."""

    written: dict[str, bytes]
    deleted: list[str]


@dataclass(frozen=True)
class Destination:
    repo: str
    private: bool = False
    branch: str | None = None

    def __post_init__(self) -> None:
        if not is_hub_id(self.repo):
            raise MoeconvError(f"{self.repo} is not a repository's id. Write it as owner/name.")

    def prepare(self, create: bool = True) -> None:
        """Find a missing token or permission now. With `create`, this makes the repository and the branch."""
        if not hub.get_token():
            raise MoeconvError(f"Pushing to {self.repo} needs a token. Run `hf auth login`, or set HF_TOKEN.")
        api = hub.HfApi()
        with _explained(self.repo):
            _retried(api.whoami)
            exists = _retried(lambda: api.repo_exists(self.repo))
            if exists and self.private and not _retried(lambda: api.repo_info(self.repo)).private:
                raise MoeconvError(
                    f"{self.repo} exists and is public. Make it private on the Hub, or leave out --private."
                )
            if create and not exists:
                _retried(lambda: api.create_repo(self.repo, private=self.private, exist_ok=True))
            if create and self.branch:
                _retried(lambda: api.create_branch(self.repo, branch=str(self.branch), exist_ok=True))
            if create or exists:  # only a writer may ask how a file would be uploaded
                _retried(lambda: api.preupload_lfs_files(self.repo, [hub.CommitOperationAdd("config.json", b"{}")]))

    def contents(self) -> RepoContents:
        """What the push would start from. A new branch starts from the main one."""
        with _explained(self.repo):
            try:
                return _contents(self.repo, self.branch)
            except hub_errors.RevisionNotFoundError:
                return _contents(self.repo, None)
            except hub_errors.RepositoryNotFoundError:
                return RepoContents(self.repo)

    def validate_card(self, card: str) -> None:
        """Ask now what the Hub would otherwise say only at the commit, after every shard."""

        def ask() -> None:
            # `RepoCard.validate` sends no token, and parses the card by rules of its own first.
            response = hub.get_session().post(
                f"{hub.HfApi().endpoint}/api/validate-yaml",
                json={"content": card, "repoType": "model"},
                headers=build_hf_headers(),
                timeout=_TIMEOUT,
            )
            hf_raise_for_status(response)

        with _explained(self.repo):
            try:
                _retried(ask)
            except hub_errors.BadRequestError as error:
                raise MoeconvError(
                    f"The Hub refuses the card for {self.repo} ({_reason(error)}), so nothing was pushed. "
                    "Correct the metadata at the top of the model's README.md, or --base-model."
                ) from None

    def upload(
        self,
        files: Mapping[str, Path | bytes],
        changes: Callable[[RepoContents], Changes],
        message: str,
        progress: Progress,
    ) -> tuple[str, Changes]:
        """Returns the commit's URL and its changes. The Hub keeps what reached it, so another run sends the rest.

        `changes` is called after the files are up, which can take hours, so that an edit made meanwhile is seen.
        """
        api = hub.HfApi()
        sizes = {name: len(data) if isinstance(data, bytes) else data.stat().st_size for name, data in files.items()}
        progress.start(sum(sizes.values()))
        additions = []
        with _explained(self.repo):
            for name, data in files.items():
                addition = hub.CommitOperationAdd(name, data)
                additions.append(addition)
                _retried(
                    partial(api.preupload_lfs_files, self.repo, [addition], revision=self.branch, free_memory=False)
                )
                progress.advance(sizes[name])

            def commit() -> tuple[str, Changes]:
                contents = self.contents()
                final = changes(contents)
                operations: list[hub.CommitOperation] = [
                    *additions,
                    *(hub.CommitOperationAdd(name, data) for name, data in final.written.items()),
                    *(hub.CommitOperationDelete(name) for name in final.deleted),
                ]
                done = api.create_commit(
                    self.repo, operations, commit_message=message, revision=self.branch, parent_commit=contents.commit
                )
                return done.commit_url, final

            return _retried(commit)


def _contents(repo: str, revision: str | None) -> RepoContents:
    api = hub.HfApi()
    commit = _retried(lambda: api.repo_info(repo, revision=revision, timeout=_TIMEOUT)).sha
    entries = _retried(lambda: list(api.list_repo_tree(repo, recursive=True, revision=commit)))
    return RepoContents(repo, commit, {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)})


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except MoeconvError:
        raise
    except Exception as error:  # the HTTP library's errors have no base class that stays across versions
        status = _status(error)
        reason = _reason(error)
        if status == 401:
            message = f"The Hub refused the token ({reason}). Run `hf auth login`, or set HF_TOKEN to a valid one."
        elif status == 403:
            message = f"The token may not write to {repo} ({reason}). Use one with write access to that owner."
        else:
            message = f"Pushing to {repo} failed ({reason}). Run `moeconv push` again: it resumes."
        raise MoeconvError(message) from None  # the cause holds the request, and so the token


def _reason(error: BaseException) -> str:
    """The Hub's own words where it gave any, on one line and without the token."""
    reason = str(error).strip() or repr(error)
    for cause in _chain(error):
        if isinstance(cause, hub_errors.HfHubHTTPError) and cause.server_message:
            reason = f"{cause.response.status_code}: {cause.server_message}"
    return " ".join(reason.split()).replace(hub.get_token() or "\0", "***")


def _retried(request: Callable[[], T]) -> T:
    for wait in _WAITS:
        try:
            return request()
        except Exception as error:
            status = _status(error)
            dropped = status is None and any("http" in type(cause).__module__ for cause in _chain(error))
            if not (dropped or status in (429, _BRANCH_MOVED) or (status or 0) >= 500):
                raise
            time.sleep(wait)
    return request()


def _status(error: BaseException) -> int | None:
    for cause in _chain(error):
        if isinstance(cause, hub_errors.HfHubHTTPError):
            return cause.response.status_code
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
