"""Turns what the user typed, a folder or a Hub id, into `Files`."""

import re
from pathlib import Path

from moeconv.errors import MoeconvError
from moeconv.paths import typed_path
from moeconv.storage.files import Files
from moeconv.storage.hub_cache import snapshot_name

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_id(text: str) -> bool:
    """Return whether the text has the form `owner/name`. The Hub is not asked."""
    return bool(_HUB_ID.fullmatch(text))


def locate(model: str | Path, revision: str | None = None) -> Files:
    """List the files of a folder or of a Hub model. A folder that exists wins over a Hub id of the same name."""
    label = str(model)
    path = typed_path(model)
    if path.is_dir():
        if revision:
            raise MoeconvError(f"{label} is a folder, so it has no revisions. Leave out --revision.")
        folder = path.resolve()
        # A snapshot in the Hub's cache is named after its commit.
        commit = folder.name if snapshot_name(folder) else None
        return Files(folder, label, commit)
    if path.exists():
        raise MoeconvError(f"{label} is a file. Give the folder that holds the model and its config.json.")
    if not is_hub_id(label):
        raise MoeconvError(f"{label} is neither a folder nor a Hub id such as owner/name. Check the path.")

    from moeconv.storage.hub_files import locate_on_hub  # The Hub library is slow to import.

    return locate_on_hub(label, revision)
