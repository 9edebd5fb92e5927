"""Finds the files that a model's code, configs and card name. Their text is only searched, and never run."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

_QUOTED_PART = re.compile(r"""(?<=["'/])[^"'/\n]{1,255}(?=["'/])""")
_RELATIVE_IMPORT = re.compile(
    r"^[ \t]*from[ \t]+(?P<dots>\.{1,9})(?P<module>\w[\w.]{0,255})?[ \t]+import[ \t]*(?P<names>\([^()]*\)|.*)",
    re.MULTILINE,
)
_CARD_LINK = re.compile(
    r"""\]\( ?<([^<>\n]{1,300})>"""  # ![a](<a b.png>)
    r"""|(?:\]\(|\]:|thumbnail:) {0,9}["']?([^\s)"']{1,300})"""  # ![a](a.png), or [a]: a.png
    r"""|(?:src|srcset|href) ?= ?(?:["']([^"'\n]{1,300})|([^\s>]{1,300}))""",
    re.IGNORECASE,
)
# These tell where the model came from and how it is stored, and name nothing that it loads.
_IGNORED_KEYS = {"_name_or_path", "name_or_path", "quantization_config"}
_CLASS_KEYS = {"auto_map", "custom_pipelines"}


def path_parts_in_code(code: str) -> set[str]:
    """Quoted words, split at slashes, since code builds a path from its parts."""
    return set(_QUOTED_PART.findall(code))


def path_parts_in_config(config: dict[str, Any]) -> set[str]:
    paths = [text.split("/") for text, _ in _strings(config) if not text.startswith(("/", "~", ".."))]
    return {part for path in paths for part in path}


def modules_in_config(config: dict[str, Any]) -> set[str]:
    """The files of the classes that `auto_map` names, relative to the config. With `--`, a class is in another repo."""
    classes = [text for text, names_class in _strings(config) if names_class and "--" not in text]
    return {name.rpartition(".")[0].replace(".", "/") + ".py" for name in classes}


def imported_modules(code: str) -> set[str]:
    """Every file that the relative imports can mean, relative to the folder of the code."""
    modules = set()
    for match in _RELATIVE_IMPORT.finditer(code.replace("\\\n", " ")):
        package = "../" * (len(match["dots"]) - 1)
        for part in filter(None, (match["module"] or "").split(".")):
            modules |= {f"{package}{part}.py", f"{package}{part}/__init__.py"}
            package += f"{part}/"
        modules.add(f"{package}__init__.py")
        for name in re.findall(r"\w+", re.sub(r"#.*", "", match["names"])):
            modules |= {f"{package}{name}.py", f"{package}{name}/__init__.py"}
    return modules


def links_in_card(card: str) -> set[str]:
    targets = ["".join(groups) for groups in _CARD_LINK.findall(card)]
    return {posixpath.normpath(unquote(re.split(r"[?#]", target)[0])) for target in targets}


def _strings(value: Any, names_class: bool = False) -> Iterator[tuple[str, bool]]:
    """Each string value in a config, and whether it is the name of a class."""
    if isinstance(value, str):
        yield value, names_class
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, names_class)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key not in _IGNORED_KEYS:
                yield from _strings(item, names_class or key in _CLASS_KEYS)
