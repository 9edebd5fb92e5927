"""A hand-written table builds a dataclass, or gets an error that points to the entry."""

import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from moeconv import MoeconvError, schema


@dataclass(frozen=True)
class Rule:
    block_size: int
    mode: Literal["round-up", "nearest"] = "nearest"


@dataclass(frozen=True)
class Settings:
    name: str
    origin: str = ""
    limit: float | None = None
    rules: tuple[Rule, ...] = ()
    by_engine: dict[str, Rule] = field(default_factory=dict)
    counts: dict[str, list[int]] = field(default_factory=dict)
    extra: dict[str, Any] | None = None


def build(table):
    return schema.build(Settings, table, "f.toml: ", hidden=("origin",))


def test_keys_and_choices_in_any_letter_case():
    table = {"NAME": "Kept", "limit": 2, "Rules": [{"Block-Size": 4, "mode": "Round_Up"}]}
    table["by-engine"] = {"Kept": {"BLOCK_SIZE": 8}}
    settings = build(table)
    assert settings == Settings("Kept", limit=2.0, rules=(Rule(4, "round-up"),), by_engine={"Kept": Rule(8)})
    assert type(settings.limit) is float


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"limt": 1}, "f.toml: the key 'limt' is unknown. Did you mean limit?"),
        ({"origin": "x"}, "f.toml: the key 'origin' is unknown."),
        ({"Name": "y"}, "f.toml: name is given twice."),
        ({"limit": "1"}, "f.toml: limit must be a number, not text in quotes."),
        ({"limit": 10**400}, "f.toml: limit is not valid"),
        ({"rules": {}}, "f.toml: rules must be a list, not a table."),
        ({"rules": [{}]}, "f.toml: rules[0].block_size is missing."),
        ({"rules": [{"block_size": True}]}, "f.toml: rules[0].block_size must be a whole number, not true or false."),
        ({"rules": [{"mode": "nearst"}]}, "f.toml: rules[0].mode: 'nearst' is unknown. Did you mean nearest?"),
        ({"by_engine": {"a": 1}}, "f.toml: by_engine.a must be a table, not a whole number."),
        ({"by_engine": {"a": {}}}, "f.toml: by_engine.a.block_size is missing."),
        ({"counts": {"a": [1, 2.5]}}, "f.toml: counts.a[1] must be a whole number, not a number with a fraction."),
    ],
)
def test_an_error_points_to_the_entry(table, message):
    with pytest.raises(MoeconvError) as refusal:
        build({"name": "x"} | table)
    assert str(refusal.value).startswith(message)


def test_a_missing_key_at_the_top():
    with pytest.raises(MoeconvError, match=r"^f\.toml: name is missing"):
        build({})


def test_a_file_name_that_is_not_utf8_stays_whole():
    assert build({"name": "a\udcff", "counts": {"\udcff": []}}) == Settings("a\udcff", counts={"\udcff": []})


WORDS = st.sampled_from(["name", "limit", "rules", "by_engine", "counts", "extra", "block_size", "mode", "\udcff"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.dates() | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=5,
)


@given(st.dictionaries(WORDS, VALUES, max_size=2))
@example({"limit": "\udcff"})
@example({"rules": ["\udcff"]})
def test_any_table_builds_or_is_refused(table):
    with suppress(MoeconvError):
        assert isinstance(build({"name": "x"} | table), Settings)


def test_a_stored_recipe_keeps_its_meaning_when_written_again():
    stored = schema.read_toml(Path(__file__).parent / "stored/v1/recipe.toml")
    assert tomllib.loads(schema.to_toml(stored)) == stored


def test_what_is_not_set_is_not_written():
    table = {"a": None, "b": ({"c": None, "d": 'é\n"😀'},)}
    assert tomllib.loads(schema.to_toml(table)) == {"b": [{"d": 'é\n"😀'}]}
