"""Turns what the user typed, a folder or a Hub id, into `Files`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from moeconv.errors import MoeconvError
from moeconv.storage.files import Files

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
    label, path = str(model), Path(model).expanduser()
    if path.is_dir():
        if revision:
            raise MoeconvError(f"{label} is a folder, so it has no revisions. Leave out --revision.")
        folder = path.resolve()
        return Files(folder, label, folder.name if folder.parent.name == "snapshots" else None)
    if path.exists():
        raise MoeconvError(f"{label} is a file. Give the folder that holds the model and its config.json.")
    if not is_hub_id(label):
        raise MoeconvError(f"{label} is neither a folder nor a Hub id such as owner/name. Check the path.")
    with hub_errors_explained(label):
        # This pins the revision. With no connection it falls back on the cache.
        snapshot = Path(hub.hf_hub_download(label, "config.json", revision=revision)).parent
    return HubFiles(snapshot, label, snapshot.name)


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
        if count == self.sizes[name] and not name.endswith(".safetensors"):
            self.fetch([name])
        if (self.folder / name).exists() or not count:
            return super().read(name, offset, count) if count else b""
        url = hub.hf_hub_url(self.label, name, revision=self.revision)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}"}
        with (
            hub_errors_explained(self.label),
            hub.get_session().stream("GET", url, headers=headers, follow_redirects=True) as response,
        ):
            hf_raise_for_status(response)
            # A mirror may ignore the range and start from the beginning.
            start = 0 if response.status_code == 206 else offset
            data = bytearray()
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) >= start + count:
                    break
            return bytes(data[start : start + count])

    def fetch(self, names: list[str]) -> None:
        with hub_errors_explained(self.label):
            for name in names:
                if not (self.folder / name).exists():
                    hub.hf_hub_download(self.label, name, revision=self.revision)

    def drop(self, name: str) -> None:
        link = self.folder / name
        blob = link.resolve()
        link.unlink(missing_ok=True)
        # Another revision in the cache may have the same file.
        if not any(path.resolve() == blob for path in self.folder.parent.rglob(link.name)):
            blob.unlink(missing_ok=True)

    def _list(self) -> dict[str, int]:
        try:
            with hub_errors_explained(self.label):
                entries = list(hub.HfApi().list_repo_tree(self.label, recursive=True, revision=self.revision))
        except MoeconvError as error:
            cached = super()._list()
            if isinstance(error.__cause__, hub_errors.HfHubHTTPError) or len(cached) < 2:
                raise
            return cached  # offline
        paths = {PurePosixPath(entry.path): entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
        return {
            str(path): size
            for path, size in sorted(paths.items())
            if not path.is_absolute() and not any(part.startswith(".") for part in path.parts)
        }
