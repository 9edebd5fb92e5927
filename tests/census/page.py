"""Writes the census as the table of docs/models.md."""

import re
from pathlib import Path

from moeconv import MoeconvError
from moeconv.conversion.planning.dialect_choice import Scope, choose_dialect
from moeconv.engines.registry import DEFAULT_TARGETS, ENGINES
from moeconv.engines.trials import trial_of
from moeconv.engines.uses import PART_TITLES
from moeconv.models.families.registry import known_families
from moeconv.numerics.formats import target_formats

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
_TABLE = re.compile(r"(?<=<!-- Begin census -->\n).*(?=<!-- End census -->)", re.DOTALL)
_TRIED_TABLE = re.compile(r"(?<=<!-- Begin trials -->\n).*(?=<!-- End trials -->)", re.DOTALL)
_FORMATS = ("fp8-block", "mxfp8", "nvfp4", "mxfp4")
_TRIED_FORMATS = ("int4", "int4a8", "int8", "fp8-channel")
_VERDICTS = ("ok", "with `--engine`", "not judged", "no")


def commands_cell(result):
    problems = []
    if result.wrong:
        problems.append(f"**wrong**: {', '.join(result.wrong)}")
    if result.refused:
        problems.append(f"refuses {', '.join(result.refused)}")
    return "; ".join(problems) or "ok"


def engine_cell(family, engine):
    """What the family's rules promise. tests/engines/loaders holds those rules to the real loaders."""
    formats_by_verdict = {}
    for fmt in _FORMATS:
        formats_by_verdict.setdefault(_verdict(family, engine, fmt), []).append(fmt)
    rule = ENGINES[engine].family_rule(family)
    usual, *others = sorted(formats_by_verdict, key=_VERDICTS.index)
    cell = usual
    if rule.through_transformers and usual == "ok":
        cell += " (Transformers backend)"
    for verdict in others:
        cell += f"; {', '.join(formats_by_verdict[verdict])}: {verdict}"
    if rule.reason and usual in ("not judged", "no"):
        return f"{cell} ({rule.reason})"
    return cell


def _verdict(family, engine, fmt):
    def choose(target):
        return choose_dialect([target_formats()[fmt]], family, None, target, Scope())

    try:
        for_engine = choose(engine)
    except MoeconvError:
        return "no"
    if engine in for_engine.unknown_engines:
        return "not judged"
    return "ok" if for_engine.dialect == choose(None).dialect else "with `--engine`"


def render(commands_cells):
    """Returns the table, from each family's cell for moeconv's own commands."""
    rows = [
        ["`model_type`", "Function", "Commands", *(ENGINES[engine].title for engine in DEFAULT_TARGETS)],
        ["---"] * (3 + len(DEFAULT_TARGETS)),
    ]
    for name, family in known_families().items():
        names = ", ".join(f"`{each}`" for each in (name, *family.aliases) if not each.endswith("_text"))
        engines = [engine_cell(family, engine) for engine in DEFAULT_TARGETS]
        kinds = dict.fromkeys(rule.kind for rule in (family.activation, *family.named_activations.values()))
        rows.append([names, " or ".join(kinds), commands_cells.get(name, "not run"), *engines])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _tried_cell(family, engine):
    formats_by_verdict = {}
    for fmt in _TRIED_FORMATS:
        verdict = _verdict(family, engine, fmt)
        refused = trial_of(engine, family.name, fmt).refuses
        # The page says once that SGLang has no linears in int4a8.
        if verdict == "ok" and refused and (engine, fmt) != ("sglang", "int4a8"):
            verdict = f"not its {' or '.join(PART_TITLES[part] for part in refused)}"
        formats_by_verdict.setdefault(verdict, []).append(fmt)
    if len(formats_by_verdict) == 1:
        return next(iter(formats_by_verdict))
    others = [f"{', '.join(formats)}: {verdict}" for verdict, formats in formats_by_verdict.items() if verdict != "ok"]
    return "; ".join(["ok", *others] if "ok" in formats_by_verdict else others)


def render_trials():
    """Returns the table of the formats that are tried family by family. Families with the same cells share a row."""
    names_by_cells = {}
    for name, family in known_families().items():
        if any(trial_of(engine, name, fmt).loads for engine in DEFAULT_TARGETS for fmt in _TRIED_FORMATS):
            cells = tuple(_tried_cell(family, engine) for engine in DEFAULT_TARGETS)
            names_by_cells.setdefault(cells, []).append(f"`{name}`")
    rows = [["`model_type`", *(ENGINES[engine].title for engine in DEFAULT_TARGETS)], ["---"] * 3]
    rows += [
        [", ".join(names), *cells] for cells, names in sorted(names_by_cells.items(), key=lambda row: -len(row[1]))
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def read_trials_table():
    return _TRIED_TABLE.search(PAGE.read_text())[0]


def read_table():
    return _TABLE.search(PAGE.read_text())[0]


def read_commands_cells():
    return dict(re.findall(r"^\| `(\w+)`[^|]*\|[^|]*\| ([^|]*) \|", read_table().partition("---")[2], re.MULTILINE))


def write(commands_cells):
    """Families that have no new cell keep the one that the page has."""
    table = render(read_commands_cells() | commands_cells)
    PAGE.write_text(_TABLE.sub(lambda _: table, PAGE.read_text()))
    PAGE.write_text(_TRIED_TABLE.sub(lambda _: render_trials(), PAGE.read_text()))
