"""A formula gives a size only where the config decides it."""

import pytest

from moeconv.models.skeleton.formulas import FormulaScope, Keys, keys_in

KEYS = Keys(aliases={"experts": ("moe.count",)}, optional=("head_dim",), choices={"kinds": ("full", "linear")})
ROWS = "heads * head_dim if head_dim else hidden"
BY_KIND = "2 * hidden if kinds[layer] == 'full' else hidden"


@pytest.mark.parametrize(
    ("formula", "settings", "expected"),
    [
        (ROWS, {"heads": 4, "head_dim": 32, "hidden": 100}, {128}),
        (ROWS, {"heads": 4, "hidden": 100}, {100}),
        (ROWS, {"head_dim": 32, "hidden": 100}, None),
        ("int(hidden * ratio) + 1", {"hidden": 10, "ratio": 0.25}, {3}),
        ("experts", {"moe": {"count": 8}}, {8}),
        ("experts", {"experts": 4, "moe": {"count": 8}}, None),
        (BY_KIND, {"hidden": 5, "kinds": ["linear", "full"]}, {10}),
        (BY_KIND, {"hidden": 5, "kinds": ["linear", "novel"]}, {5, 10}),
        (BY_KIND, {"hidden": 5, "kinds": ["linear"]}, {5, 10}),
        ("hidden", {"hidden": 5, "per_layer_config": {"01": {"hidden": 7}}}, {7}),
        ("either(hidden, unknown)", {"hidden": 5}, None),
        *(("heads * hidden", {"heads": 10**9, "hidden": odd}, None) for odd in ("x", [0], True, 1.5, 10**400, {})),
        ("hidden // heads", {"hidden": 5, "heads": 0}, None),
    ],
)
def test_sizes(formula, settings, expected):
    assert FormulaScope(settings, KEYS, layer=1).shape(formula) == (expected,)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("on and absent", None),
        ("off and absent", False),
        ("on or absent", True),
        ("not (on and absent)", None),
        ("not head_dim", True),
        ("has('router') and not has('dense')", True),
    ],
)
def test_conditions(condition, expected):
    assert FormulaScope({"on": True, "off": False}, KEYS, 0, {"router"}).holds(condition) is expected


def test_the_keys_of_a_formula():
    assert keys_in("int(a * b.c), either(d[layer], unknown)") == ("a", "b.c", "d")
