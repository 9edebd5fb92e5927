"""The layout of the Hub library's cache.

A file is a link, `models--owner--name/snapshots/<commit>/<file>`, to `blobs/<etag>` in the same repository's folder.
For a Xet file that blob is itself a link, to `blobs/<prefix>/<hash>` in a store that the whole cache shares.
"""

import re
from pathlib import Path

_SNAPSHOT = re.compile(r"models--(?:[^/]+--)?(?P<name>[^/]+)/snapshots/[0-9a-f]{40}")
_BLOB = re.compile(r"(?P<cache>.*)/(?:models--[^/]+/blobs|blobs/[0-9a-f]{2})/(?:[0-9a-f]{40}|[0-9a-f]{64})")


def snapshot_name(folder: Path) -> str | None:
    """The repository's name without its owner, if the folder is a snapshot in a cache."""
    match = _SNAPSHOT.fullmatch("/".join(folder.parts[-3:]))
    return match["name"] if match else None


def cache_of_blob(path: Path) -> Path | None:
    """The cache's folder, if the path is a blob of a repository or of the shared store."""
    match = _BLOB.fullmatch(path.as_posix())
    return Path(match["cache"]) if match else None


def remove_from_cache(snapshot: Path, name: str) -> None:
    """Delete one file of a snapshot, and free its space unless another file, revision or repository uses it."""
    repository = snapshot.parent.parent
    blob = _linked_blob(snapshot / name, repository)
    (snapshot / name).unlink(missing_ok=True)
    if blob is None or any(_linked_blob(path, repository) == blob for path in snapshot.parent.rglob("*")):
        return
    if not blob.is_symlink():
        blob.unlink(missing_ok=True)
        return

    from huggingface_hub import DeleteCacheStrategy  # Only a Hub model gets here, and the import is slow.

    # The library locks the shared blob, updates the manifest of its users, and deletes it with the last of them.
    DeleteCacheStrategy(
        expected_freed_size=0,
        blobs=frozenset([blob]),
        refs=frozenset(),
        repos=frozenset(),
        snapshots=frozenset(),
        cache_dir=repository.parent,
    ).execute()


def _linked_blob(link: Path, repository: Path) -> Path | None:
    try:
        target = link.parent / link.readlink()
    except OSError:  # it is no link, or another rank has just removed it
        return None
    blobs = repository / "blobs"
    return blobs / target.name if target.parent.resolve() == blobs.resolve() else None
