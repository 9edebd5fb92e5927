"""Which files are a folder's own, and so may be uploaded."""

from pathlib import Path


def links_out(folder: Path, name: str) -> bool:
    """`folder` is a resolved path. A snapshot in the Hub's cache owns the files that it links to in that cache."""
    target = (folder / name).resolve()
    if target.is_relative_to(folder):
        return False
    repository = folder.parent.parent
    if folder.parent.name != "snapshots" or not repository.name.startswith("models--"):
        return True
    # Each repository has a store, and since huggingface_hub 2 the whole cache shares another.
    return not any(target.is_relative_to(owner / "blobs") for owner in (repository, repository.parent))
