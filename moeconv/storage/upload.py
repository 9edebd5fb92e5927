"""Uploads a model to the Hub: the large files first, then one commit that changes everything at once."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors

from moeconv.errors import MoeconvError
from moeconv.progress import Progress
from moeconv.storage.hub import is_hub_id
from moeconv.storage.side_files import RESCALING, describes_weights

T = TypeVar("T")
_WAITS = (1, 4, 15, 60, 120)  # seconds before each new attempt; the client also retries some requests by itself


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
        with self._explained():
            _retried(api.whoami)
            exists = _retried(lambda: api.repo_exists(self.repo))
            if exists and self.private and not api.repo_info(self.repo).private:
                raise MoeconvError(
                    f"{self.repo} exists and is public. Make it private on the Hub, or leave out --private."
                )
            if create and not exists:
                _retried(lambda: api.create_repo(self.repo, private=self.private, exist_ok=True))
            if create and self.branch:
                _retried(lambda: api.create_branch(self.repo, branch=str(self.branch), exist_ok=True))
            if create or exists:  # only a writer may ask how a file would be uploaded
                _retried(lambda: api.preupload_lfs_files(self.repo, [hub.CommitOperationAdd("config.json", b"{}")]))

    def stale_files(self, names: list[str]) -> list[str]:
        """Weights, and their descriptions, that the repository holds and the new model does not."""
        with self._explained():
            try:
                present = _retried(lambda: hub.HfApi().list_repo_files(self.repo, revision=self.branch))
            except (hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError):
                return []
        return sorted(name for name in set(present) - set(names) if describes_weights(name) or name == RESCALING)

    def upload(self, files: Mapping[str, Path | bytes], message: str, progress: Progress) -> str:
        """Returns the commit's URL. The Hub keeps what reached it, so another run sends only the rest."""
        api = hub.HfApi()
        sizes = {name: len(data) if isinstance(data, bytes) else data.stat().st_size for name, data in files.items()}
        progress.start(sum(sizes.values()))
        additions = []
        with self._explained():
            for name, data in files.items():
                additions.append(addition := hub.CommitOperationAdd(name, data))
                _retried(
                    partial(api.preupload_lfs_files, self.repo, [addition], revision=self.branch, free_memory=False)
                )
                progress.advance(sizes[name])

            def commit() -> str:
                deletions = [hub.CommitOperationDelete(name) for name in self.stale_files(list(files))]
                return api.create_commit(
                    self.repo, [*additions, *deletions], commit_message=message, revision=self.branch
                ).commit_url

            return _retried(commit)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except MoeconvError:
            raise
        except Exception as error:  # the HTTP library's errors have no base class that stays across versions
            if (status := _status(error)) == 401:
                message = "The Hub refused the token. Run `hf auth login`, or set HF_TOKEN to a valid one."
            elif status == 403:
                message = f"The token may not write to {self.repo}. Use one with write access to that owner."
            else:
                cause = (str(error).strip() or repr(error)).splitlines()[0].replace(hub.get_token() or "\0", "***")
                message = f"Pushing to {self.repo} failed ({cause}). Run `moeconv push` again: it resumes."
            raise MoeconvError(message) from None  # the cause holds the request, and so the token


def _retried(request: Callable[[], T]) -> T:
    for wait in _WAITS:
        try:
            return request()
        except Exception as error:
            status = _status(error)
            dropped = status is None and any("http" in type(each).__module__ for each in _chain(error))
            if not (dropped or status == 429 or (status or 0) >= 500):
                raise
            time.sleep(wait)
    return request()


def _status(error: BaseException) -> int | None:
    return next(
        (each.response.status_code for each in _chain(error) if isinstance(each, hub_errors.HfHubHTTPError)), None
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
