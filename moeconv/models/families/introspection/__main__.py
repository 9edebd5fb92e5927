"""Writes the files of `known/` for the families of some unquantized checkpoints.

    python -m moeconv.models.families.introspection FOLDER ...

Only configs and headers are read, so a tiny random model serves as well as a release.
"""

import sys
from pathlib import Path

from moeconv.models.families.introspection import NotUnderstood, tables
from moeconv.models.families.introspection.description import describe
from moeconv.models.families.registry import KNOWN
from moeconv.storage.checkpoint import open_checkpoint
from moeconv.storage.hub import locate


def write_table(folder: Path) -> str:
    """Returns a line that says what was done."""
    checkpoint = open_checkpoint(locate(folder, None))
    path = KNOWN / f"{Path(checkpoint.config['model_type']).name}.toml"
    try:
        found = describe(checkpoint.config, checkpoint.tensors)
    except NotUnderstood as reason:
        state = "stays as it was written by hand" if path.exists() else "must be written by hand"
        return f"{path.name} {state}, because {reason}."
    old = path.read_text(encoding="utf-8") if path.exists() else ""
    new = tables.updated(old, found)
    path.write_text(new, encoding="utf-8")
    return f"{path.name} is up to date." if new == old else f"{path.name} was written."


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for argument in sys.argv[1:]:
        sys.stdout.write(write_table(Path(argument)) + "\n")
