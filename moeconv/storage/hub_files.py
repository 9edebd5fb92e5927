"""The files of a model on the Hub, at one commit."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from huggingface_hub import errors as hub_errors

from moeconv.errors import MoeconvError
from moeconv.storage.checkpoint import ADAPTER_CONFIG, CONFIG
from moeconv.storage.file_layouts import MISTRAL
from moeconv.storage.files import Files
from moeconv.storage.hub_cache import remove_from_cache
from moeconv.storage.hub_requests import download, list_files, read_range
from moeconv.storage.stamps import PinnedRevision, Stamps

# The first match counts, since a gated repository's error is a kind of "not found".
_EXPLANATIONS = {
    hub_errors.GatedRepoError: "is gated. Accept its terms on the Hub, then run `hf auth login`",
    hub_errors.RevisionNotFoundError: "has no such revision. Check --revision",
    hub_errors.RepositoryNotFoundError: (
        "is not a path here, and the Hub shows no such model. Check the name, or run `hf auth login`"
    ),
}


@contextmanager
def hub_errors_explained(repo: str) -> Iterator[None]:
    """Turn whatever a request about `repo` raises into a `MoeconvError` with a remedy."""
    try:
        yield
    except MoeconvError:
        raise
    except Exception as error:  # The HTTP library's errors have no base class that stays across versions.
        raise MoeconvError(f"{repo} {_explanation(error)}.") from error


def _explanation(error: Exception) -> str:
    for kind, explanation in _EXPLANATIONS.items():
        if isinstance(error, kind):
            return explanation
    cause = str(error).strip().split("\n")[0] or type(error).__name__
    return f"could not be reached on the Hub ({cause}). Check the name and the connection"


class HubFiles(Files):
    """A snapshot in the Hub's cache. Headers are read by range request, so that planning downloads no weights."""

    def read(self, name: str, offset: int, count: int) -> bytes:
        count = min(count, self.sizes[name] - offset)
        if count <= 0:
            return b""
        if count == self.sizes[name] and not name.endswith(".safetensors"):
            self.fetch([name])
        if (self.folder / name).exists():
            return super().read(name, offset, count)
        with hub_errors_explained(self.label):
            return read_range(self.label, name, self.revision, offset, count)

    def fetch(self, names: list[str]) -> None:
        with hub_errors_explained(self.label):
            for name in names:
                if not (self.folder / name).exists():
                    download(self.label, name, self.revision)

    def drop(self, name: str) -> None:
        remove_from_cache(self.folder, name)

    def _stamp(self) -> Stamps:
        return PinnedRevision(self.folder, self.revision)

    def _list(self) -> dict[str, int]:
        try:
            with hub_errors_explained(self.label):
                sizes = list_files(self.label, self.folder.name)
        except MoeconvError as error:
            # Without a connection the cache will do, if it holds more than the config that pinned the commit.
            cached = super()._list()
            hub_refused = isinstance(error.__cause__, hub_errors.HfHubHTTPError)
            if hub_refused or len(cached) < 2:
                raise
            return cached
        paths = {PurePosixPath(name): size for name, size in sizes.items()}
        return {
            str(path): size
            for path, size in sorted(paths.items())
            if not path.is_absolute() and not any(part.startswith(".") for part in path.parts)
        }


def locate_on_hub(repo: str, revision: str | None) -> HubFiles:
    with hub_errors_explained(repo):
        snapshot = _pinned_snapshot(repo, revision)
    return HubFiles(snapshot, repo, snapshot.name)


def _pinned_snapshot(repo: str, revision: str | None) -> Path:
    """Download the config, which pins the revision to a commit. With no connection this falls back on the cache."""
    # An adapter is located too, so that it is refused with its own remedy.
    for name in (CONFIG, ADAPTER_CONFIG, MISTRAL.config):
        with suppress(hub_errors.RemoteEntryNotFoundError):
            return download(repo, name, revision).parent
    raise MoeconvError(f"{repo} has no {CONFIG}. Give the repository that holds a finished model.")
