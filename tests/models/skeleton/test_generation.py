"""Each file of `known/` is what the generator writes, and holds for configs that the generator has not seen."""

import tomllib
from fnmatch import fnmatchcase

import pytest

from moeconv.models.families.registry import known_families
from moeconv.models.model import open_model
from moeconv.models.skeleton.comparison import compare
from moeconv.models.skeleton.skeleton import EVERY_FAMILY, KNOWN, skeleton_of
from tests.support.skeletons import model_of
from tests.support.zoo import FAMILIES


def test_every_family_has_a_skeleton():
    assert [name for name, family in known_families().items() if skeleton_of(family) is None] == []


def test_amendments_name_what_exists():
    families = known_families()
    tables = tomllib.loads((KNOWN.parent / "amendments.toml").read_text())
    del tables[EVERY_FAMILY]
    for name, amendments in tables.items():
        skeleton = skeleton_of(families[name])
        tensors = [tensor for part in skeleton.outer + skeleton.layer for tensor in part.tensors]
        for glob in (*skeleton.only, *skeleton.released_as):
            assert any(fnmatchcase(tensor, glob) for tensor in tensors), f"{name}: {glob}"
        for key, conditions in amendments.get("older_forms", {}).items():
            assert set(conditions) <= set(skeleton.keys.choices[key]), f"{name}: {key}"


@pytest.mark.parametrize("name", sorted(FAMILIES))
def test_the_skeleton_is_what_the_generator_writes(zoo, name, request):
    if name != "mixtral" and not request.config.getoption("--all-families"):
        pytest.skip("it takes several seconds, so it needs --all-families")
    from moeconv.models.skeleton.generation.generator import Generator
    from moeconv.models.skeleton.generation.writing import as_toml

    seed = open_model(zoo(name))
    generator = Generator(seed)
    assert as_toml(generator.skeleton()) == (KNOWN / f"{name}.toml").read_text()

    fresh = generator.explorer.mixed_samples(16)
    assert fresh
    for sample in fresh:
        found = compare(model_of(sample, seed), skeleton_of(seed.family))
        assert (found.missing, found.misshapen) == ({}, {}), sample.settings
        assert found.checked
