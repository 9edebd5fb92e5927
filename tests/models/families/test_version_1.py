"""Families keep the keys and the digests under which the first release stored them."""

import json
from pathlib import Path

import pytest

from moeconv.models.families.config import ModelConfig
from moeconv.models.families.family import STANDARD
from moeconv.models.families.registry import family_from_record, family_of, known_families
from moeconv.models.families.version_1 import family_record
from moeconv.schema import to_toml

STORED = json.loads((Path(__file__).parents[2] / "stored" / "v1" / "families.json").read_text())


@pytest.mark.parametrize("name", STORED)
def test_a_built_in_family_is_stored_as_it_was(name):
    family = known_families().get(name, STANDARD)
    assert repr(family.resume_key()) == STORED[name]["repr"]
    assert json.dumps(family_record(family)) == json.dumps(STORED[name]["record"])


@pytest.mark.parametrize("name", STORED)
def test_a_record_is_read_whole(name):
    assert repr(family_from_record(STORED[name]["record"], "").resume_key()) == STORED[name]["repr"]


@pytest.mark.parametrize("name", STORED)
def test_a_file_with_the_old_keys_is_read_whole(name, tmp_path):
    (tmp_path / "family.toml").write_text(to_toml({name: STORED[name]["record"]}))
    family = family_of(ModelConfig({"model_type": name}), tmp_path / "family.toml")
    assert repr(family.resume_key()) == STORED[name]["repr"]
