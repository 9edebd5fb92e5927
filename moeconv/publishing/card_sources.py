"""Reads the card in a model's folder and the one on the Hub, and decides what is published."""

import re
from dataclasses import replace

from moeconv.errors import MoeconvError
from moeconv.publishing.card_edits import checksums, keep_edits
from moeconv.publishing.card_file import CARD, Card, parse_card, require_card_size
from moeconv.publishing.upload import RepoContents
from moeconv.storage.files import Files

_COMMIT_TITLE = re.compile(r"Upload .* weights with moeconv")


def commit_title(formats: list[str]) -> str:
    return f"Upload {' and '.join(formats) or 'bf16'} weights with moeconv"


def card_name(side_files: list[str]) -> str:
    """The card's name in whatever letter case the folder has it."""
    if CARD in side_files:
        return CARD
    return next((name for name in side_files if name.lower() == CARD.lower()), CARD)


def folder_card(files: Files, side_files: list[str]) -> Card:
    name = card_name(side_files)
    if name not in side_files:
        return Card()
    require_card_size(files.sizes[name], files.show(name))
    return parse_card(files.read(name, 0, files.sizes[name]), files.show(name))


def card_to_publish(generated: Card, source: Card, contents: RepoContents, force: bool) -> str:
    """The generated card with the edits that were made on the Hub. `source` is the card that it inherits from."""
    on_hub = _hub_card(contents)
    if on_hub.section is None and on_hub == source:
        on_hub = Card()  # the generated card has inherited all of it that holds for the new weights
    elif on_hub.section is not None and on_hub.checksums is None:
        # Release 0.1.0 recorded no checksums, but the repository's history holds the card that it wrote.
        written = _hub_card(contents.at_last_commit_titled(_COMMIT_TITLE))
        on_hub = replace(on_hub, checksums=written.checksums or checksums(written))
    merged = keep_edits(generated, on_hub)
    if merged.lost and not force:
        raise MoeconvError(
            f"The card of {contents.repo} was edited on the Hub, and the push cannot keep {'; '.join(merged.lost)}. "
            "Move your text out of moeconv's section, make the same edit in the folder's README.md, "
            "or pass --force to replace that part."
        )
    text = merged.card.text()
    require_card_size(len(text.encode()), f"The card for {contents.repo}")
    return text


def _hub_card(contents: RepoContents) -> Card:
    if CARD not in contents.sizes:
        return Card()
    where = f"{CARD} in {contents.repo} on the Hub"
    require_card_size(contents.sizes[CARD], where)
    return parse_card(contents.read(CARD), where)
