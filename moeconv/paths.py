"""Paths as people type them."""

from pathlib import Path

from moeconv.errors import MoeconvError


def typed_path(path: str | Path) -> Path:
    """Expand a leading `~` or `~user`, as a shell does."""
    try:
        return Path(path).expanduser()
    except RuntimeError as error:
        raise MoeconvError(f"The path {path} begins with an unknown home folder. Write it out in full.") from error
