"""Finds `formats/` and `recipes/`: inside the package in a wheel, beside it in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def data_files(folder: str) -> dict[str, Path]:
    """The TOML files of a data folder, by stem."""
    root = _PACKAGE if (_PACKAGE / folder).is_dir() else _PACKAGE.parent
    return {path.stem: path for path in sorted((root / folder).glob("*.toml"))}
