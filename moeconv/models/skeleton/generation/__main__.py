"""Writes the files of `known/` for the families of some unquantized checkpoints.

    python -m moeconv.models.skeleton.generation FOLDER ...

Only configs and headers are read. Give it tiny models, since each is built about a hundred times.
"""

import sys

from moeconv.models.model import open_model
from moeconv.models.skeleton.generation.generator import Generator
from moeconv.models.skeleton.generation.writing import as_toml
from moeconv.models.skeleton.skeleton import KNOWN

if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for folder in sys.argv[1:]:
        seed = open_model(folder)
        path = KNOWN / f"{seed.family.name}.toml"
        path.write_text(as_toml(Generator(seed).skeleton()), encoding="utf-8")
        sys.stdout.write(f"{path.name} was written.\n")
