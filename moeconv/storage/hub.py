"""Turns what the user typed, a folder or a Hub id, into `Files`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from huggingface_hub import errors as hub_errors

from moeconv.errors import MoeconvError
from moeconv.paths import typed_path
from moeconv.storage.checkpoint import ADAPTER_CONFIG, CONFIG
from moeconv.storage.files import Files
from moeconv.storage.hub_cache import remove_from_cache, snapshot_name
from moeconv.storage.hub_requests import download, list_files, read_range
from moeconv.storage.stamps import PinnedRevision, Stamps

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_REMEDIES = {
    hub_errors.GatedRepoError: "is gated. Accept its terms on the Hub, then run `hf auth login`",
    hub_errors.RevisionNotFoundError: "has no such revision. Check --revision",
    hub_errors.RepositoryNotFoundError: (
        "is not a path here, and the Hub shows no such model. Check the name, or run `hf auth login`"
    ),
}


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text))


def locate(model: str | Path, revision: str | None = None) -> Files:
    label, path = str(model), typed_path(model)
    if path.is_dir():
        if revision:
            raise MoeconvError(f"{label} is a folder, so it has no revisions. Leave out --revision.")
        folder = path.resolve()
        return Files(folder, label, folder.name if snapshot_name(folder) else None)
    if path.exists():
        raise MoeconvError(f"{label} is a file. Give the folder that holds the model and its config.json.")
    if not is_hub_id(label):
        raise MoeconvError(f"{label} is neither a folder nor a Hub id such as owner/name. Check the path.")
    with hub_errors_explained(label):
        snapshot = _pinned_snapshot(label, revision)
    return HubFiles(snapshot, label, snapshot.name)


def _pinned_snapshot(repo: str, revision: str | None) -> Path:
    """Downloading a file pins the revision. With no connection it falls back on the cache."""
    for name in (CONFIG, ADAPTER_CONFIG):  # an adapter is located, so that it is refused with its own remedy
        with suppress(hub_errors.RemoteEntryNotFoundError):
            return download(repo, name, revision).parent
    raise MoeconvError(f"{repo} has no {CONFIG}. Give the repository that holds a finished model.")


@contextmanager
def hub_errors_explained(repo: str) -> Iterator[None]:
    try:
        yield
    except MoeconvError:
        raise
    except Exception as error:  # the HTTP library's errors have no base class that stays across versions
        cause = str(error).strip().split("\n")[0] or type(error).__name__
        fallback = f"could not be reached on the Hub ({cause}). Check the name and the connection"
        remedy = next((text for kind, text in _REMEDIES.items() if isinstance(error, kind)), fallback)
        raise MoeconvError(f"{repo} {remedy}.") from error


class HubFiles(Files):
    """Reads headers by range request, so that planning downloads no weights."""

    def read(self, name: str, offset: int, count: int) -> bytes:
        count = max(0, min(count, self.sizes[name] - offset))
        if not count:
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
            cached = super()._list()
            if isinstance(error.__cause__, hub_errors.HfHubHTTPError) or len(cached) < 2:
                raise
            return cached  # offline
        paths = {PurePosixPath(name): size for name, size in sizes.items()}
        return {
            str(path): size
            for path, size in sorted(paths.items())
            if not path.is_absolute() and not any(part.startswith(".") for part in path.parts)
        }
