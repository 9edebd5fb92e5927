"""A README.md in its parts: the metadata, moeconv's section, and the text around that section."""

import re
from dataclasses import dataclass, field, replace

import yaml

from moeconv.errors import MoeconvError

CARD = "README.md"
MAX_CARD_BYTES = 10 * 2**20
_START, _END = "<!-- moeconv card -->", "<!-- end of moeconv card -->"
_CHECKSUMS = re.compile(r"^<!-- moeconv checksums: ([0-9a-f: ]*) -->$", re.MULTILINE)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Setting:
    """One key of the metadata."""

    value: object = field(compare=False)
    text: str = field(compare=False)  # the key and its value as they were written
    canonical: str  # the same in one layout. It is only compared: it turns the language `no` into `false`

    @classmethod
    def of(cls, key: str, value: object, text: str | None = None) -> "Setting":
        canonical = yaml.safe_dump({key: value}, allow_unicode=True)
        return cls(value, text or canonical, canonical)


@dataclass(frozen=True)
class Card:
    settings: dict[str, Setting] = field(default_factory=dict)  # all of the metadata but the tags
    tags: list[str] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)  # those in the metadata
    above: str = ""
    section: str | None = None
    below: str = ""  # all of the text, in a card that has no section
    checksums: dict[str, str] | None = None  # of what the push that wrote this card took from its folder
    unreadable_metadata: bool = False  # it is then part of the text, licence included
    broken_section: bool = False  # one of its two markers is gone

    @property
    def base_models(self) -> list[str]:
        named = self.settings["base_model"].value if "base_model" in self.settings else []
        return [str(name) for name in named] if isinstance(named, list) else [str(named)]

    def text(self) -> str:
        front = "".join(f"{comment}\n" for comment in self.comments)
        front += "".join(setting.text for setting in self.settings.values())
        front += Setting.of("tags", self.tags).text
        checksums = " ".join(f"{name}:{value}" for name, value in (self.checksums or {}).items())
        ending = f"<!-- moeconv checksums: {checksums} -->\n{_END}"
        blocks = [f"---\n{front}---", self.above, _START, self.section, ending, self.below]
        return "\n\n".join(block for block in blocks if block) + "\n"


def require_card_size(size: int, where: str) -> None:
    if size > MAX_CARD_BYTES:
        raise MoeconvError(
            f"{where} is over {MAX_CARD_BYTES:,} bytes, the limit for a card. Move its pictures or tables into files."
        )


def parse_card(data: bytes, where: str) -> Card:
    try:
        text = re.sub(r"\r\n?", "\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise MoeconvError(f"{where} is not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from error
    card = Card()
    match = _FRONT_MATTER.match(text)
    if match:
        try:
            card, text = _parse_metadata(match[1]), text[match.end() :]
        except Exception:  # PyYAML lets through whatever a tag's constructor raises, such as KeyError
            card = Card(unreadable_metadata=True)

    above, start, rest = text.partition(_START)
    section, end, below = rest.partition(_END)
    if not (start and end):
        return replace(card, below=_tidy(text), broken_section=_START in text or _END in text)
    recorded = _CHECKSUMS.search(section)
    if recorded:
        card = replace(card, checksums=dict(re.findall(r"(\w+):(\w+)", recorded[1])))
    return replace(card, above=_tidy(above), section=_tidy(section), below=_tidy(below))


def _tidy(text: str) -> str:
    """Remove moeconv's markers, and the blank lines at both ends. The first line keeps its indentation."""
    text = _CHECKSUMS.sub("", text).replace(_START, "").replace(_END, "").rstrip()
    indentation = len(text) - len(text.lstrip())
    return text[text.rfind("\n", 0, indentation) + 1 :]


def _parse_metadata(front: str) -> Card:
    comments, position = [], 0
    for token in yaml.scan(front):
        if isinstance(token, yaml.AliasToken):
            raise ValueError("Aliases can make a small text an enormous value.")
        comments += re.findall(r"#.*", front[position : token.start_mark.index])
        position = max(position, token.end_mark.index)
    root = yaml.compose(front, Loader=yaml.SafeLoader)
    if root is None:
        return Card(comments=comments)
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("The metadata is not a mapping.")

    settings, tags = {}, []
    for key, node in root.value:
        text = yaml.serialize(yaml.MappingNode(root.tag, [(key, node)], flow_style=False), allow_unicode=True)
        text = text.removesuffix("...\n")  # PyYAML ends the document after a block that keeps its blank lines
        (value,) = yaml.safe_load(text).values()
        if key.value != "tags":
            settings[key.value] = Setting.of(key.value, value, text)
        elif value is not None:
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            tags = [item.value for item in items if isinstance(item, yaml.ScalarNode)]
    return Card(settings, tags, comments)
