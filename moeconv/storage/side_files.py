"""Chooses the files that travel with the weights, and says which stay behind. docs/files.md gives the rule."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from moeconv.errors import listing
from moeconv.storage import file_kinds as kinds
from moeconv.storage.checkpoint import Checkpoint
from moeconv.storage.file_layouts import FILE_LAYOUTS
from moeconv.storage.files import LFS_POINTER, Files, refuse_lfs_pointer
from moeconv.storage.links import untrusted_links
from moeconv.storage.needed_files import needed_files
from moeconv.storage.output import EVALUATION, REPORT, REPORT_PAGE

UNPACK_RECORD = "moeconv-unpack.json"
RESCALING = "moeconv-rescaling.json"
CHOSEN_RECIPE = "moeconv-recipe.toml"
# Each command writes or uploads these itself where they apply, so nobody misses them.
_REWRITTEN = {"hf_quant_config.json", REPORT, REPORT_PAGE, EVALUATION, UNPACK_RECORD, CHOSEN_RECIPE}
# These describe the source's weights, and would contradict the new ones.
_STALE = {
    *_REWRITTEN,
    "quant_cfg.json",
    "quantization_config.json",
    "quantize_config.json",
    "recipe.yaml",
    *(layout.config for layout in FILE_LAYOUTS),  # the other layout's makes the engines look for its weights
}
_MOST_NAMED = 20


@dataclass(frozen=True)
class SideFiles:
    copied: list[str]
    notices: list[str]  # what was left behind, and why


def side_files(checkpoint: Checkpoint, include: str | Sequence[str] = ()) -> SideFiles:
    """Choose the files that the model needs, and those that match a glob of `include`."""
    files = checkpoint.files
    globs = [include] if isinstance(include, str) else list(include)
    names = files.sizes.keys() - set(checkpoint.shards)
    rewritten = {*_REWRITTEN, checkpoint.layout.config, checkpoint.layout.index}
    links = (untrusted_links(checkpoint) & names) - rewritten
    candidates = {name for name in names - links if not _contradicts_new_weights(name)}
    needed = needed_files(checkpoint, candidates) | (candidates & {RESCALING})

    matches = {glob: {name for name in files.sizes if _matches(name, glob)} for glob in globs}
    asked_for = set().union(*matches.values()) - needed - links
    contradicting = asked_for - candidates
    exact_paths = {glob.removeprefix("./") for glob in globs}
    secrets = {name for name in asked_for - exact_paths if kinds.is_secret(name)}
    included = asked_for - contradicting - secrets
    copied = needed | included
    _refuse_lfs_pointers(files, copied)

    notices = []
    unfollowed = links | set(files.unfollowed_links)
    if unfollowed:
        notices.append(
            f"Left behind, as links that lead out of the model's folder or to nothing that may be copied: "
            f"{_named(unfollowed)}. Put the files themselves in the folder if the model needs them."
        )
    left = names - copied - links - contradicting - secrets - rewritten
    if left:
        notices.append(
            f"Left behind, as no part of the model: {_named(_collapsed(left, copied))}. Pass --include GLOB for more."
        )
    unmatched = [glob for glob in matches if not matches[glob]]
    if unmatched:
        notices.append(f"--include {_named(unmatched)} matches no file in {files.label}.")
    if contradicting:
        notices.append(f"--include does not copy {_named(contradicting)}, which would contradict the new weights.")
    if secrets:
        notices.append(f"--include does not copy what may be a secret, unless given its exact path: {_named(secrets)}.")
    weights = [name for name in included if kinds.WEIGHTS.fullmatch(name)]
    if weights:
        notices.append(
            f"--include copies {_named(weights)} unchanged: these weights are neither converted nor checked."
        )
    return SideFiles(sorted(copied), notices)


def names_private_files(notice: str) -> bool:
    """Whether this is one of the notices above. They list a working folder, so they are never published."""
    return notice.startswith(("Left behind, ", "--include "))


def _contradicts_new_weights(name: str) -> bool:
    return "/" not in name and (name.lower() in _STALE or bool(kinds.MAIN_WEIGHTS.fullmatch(name)))


def _matches(name: str, glob: str) -> bool:
    """As in the Hub's own patterns, `*` also matches a slash. A folder stands for all that is in it."""
    glob = glob.removeprefix("./").rstrip("/")
    patterns = (glob, f"{glob}/*", glob.replace("**/", ""))
    return name == glob or any(fnmatchcase(name, pattern) for pattern in patterns)


def _refuse_lfs_pointers(files: Files, names: set[str]) -> None:
    for name in sorted(names):
        is_optional = kinds.PICTURE.fullmatch(name) or name.endswith(".pdf")
        if not is_optional and (files.folder / name).exists():
            refuse_lfs_pointer(files.read(name, 0, len(LFS_POINTER)), files.show(name))


def _collapsed(left: set[str], copied: set[str]) -> set[str]:
    """Put in each file's place the highest folder of which nothing is copied."""
    used = {folder for name in copied for folder in PurePosixPath(name).parents}
    entries = set()
    for name in left:
        unused = [folder for folder in PurePosixPath(name).parents[:-1] if folder not in used]
        entries.add(f"{unused[-1]}/" if unused else name)
    return entries


def _named(names: Iterable[str]) -> str:
    """Folders come first, so that a hundred logs do not hide a sub-model. An odd name cannot break the line."""
    ordered = sorted(names, key=lambda name: (not name.endswith("/"), name))
    return listing((name if name.isprintable() else ascii(name) for name in ordered), _MOST_NAMED)
