"""Keeps what was edited in the card on the Hub, by a three-way merge of the card's parts.

Each push records in the card a checksum of every part that it generated. A part on the Hub that no longer matches
its checksum was edited there, and a newly generated part that does not match has changed in the folder.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from moeconv.publishing.card_file import Card, Setting


class _Part(NamedTuple):
    kind: str  # "setting", "tag", "comment" or "text"
    name: str


_ABOVE = _Part("text", "the text above moeconv's section")
_SECTION = _Part("text", "moeconv's own section")
_BELOW = _Part("text", "the text below moeconv's section")


@dataclass(frozen=True)
class Merged:
    card: Card
    lost: list[str]  # the edits that the card could not keep


def checksums(card: Card) -> dict[str, str]:
    # Names are hashed too, since a name could end the HTML comment that holds these.
    return {_checksum(list(part)): _checksum(content) for part, content in _parts(card).items()}


def keep_edits(generated: Card, on_hub: Card) -> Merged:
    """Where both sides changed a part, the generated one is taken, and the other is reported as lost."""
    lost = []
    if on_hub.unreadable_metadata:
        lost.append("the metadata, which is not plain YAML")
    if on_hub.broken_section:
        lost.append("moeconv's own section, which lacks one of its markers")
    if on_hub.section is None:
        # A card that was written by hand goes on top, unless the folder holds the same text.
        generate_samples = "" if on_hub.below == generated.below else on_hub.below
        on_hub = replace(on_hub, above=generate_samples, below="", checksums={})

    new_parts, hub_parts, kept = _parts(generated), _parts(on_hub), {}
    for part in hub_parts | new_parts:
        new, current = new_parts.get(part), hub_parts.get(part)
        recorded = (on_hub.checksums or {}).get(_checksum(list(part)), _checksum(None))
        if _checksum(current) in (recorded, _checksum(new)):
            kept[part] = new
        elif _checksum(new) == recorded and part != _SECTION:
            kept[part] = current
        else:
            kept[part] = new
            lost.append(f"the metadata's {part.name}" if part.kind == "setting" else part.name)
    return Merged(replace(_assembled(kept), checksums=checksums(generated)), lost)


def _parts(card: Card) -> dict[_Part, Setting | str]:
    texts = {_ABOVE: card.above, _SECTION: card.section, _BELOW: card.below}
    return {
        **{_Part("setting", key): setting for key, setting in card.settings.items()},
        **{_Part("tag", tag): tag for tag in card.tags},
        **{_Part("comment", comment): comment for comment in card.comments},
        **{part: text for part, text in texts.items() if text},
    }


def _assembled(parts: dict[_Part, Any]) -> Card:
    present = {part: content for part, content in parts.items() if content is not None}
    return Card(
        settings={part.name: setting for part, setting in present.items() if part.kind == "setting"},
        tags=[part.name for part in present if part.kind == "tag"],
        comments=[part.name for part in present if part.kind == "comment"],
        above=present.get(_ABOVE, ""),
        section=present.get(_SECTION),
        below=present.get(_BELOW, ""),
    )


def _checksum(content: object) -> str:
    """A setting counts by its value, since the Hub's editor lays YAML out in its own way."""
    text = content.canonical if isinstance(content, Setting) else ascii(content)
    return hashlib.sha256(text.encode()).hexdigest()[:10]
