"""docs/models.md says what the census finds."""

import moeconv
from moeconv.models.families.registry import known_families
from tests.census import page
from tests.census.commands import NOT_RUN, ONLY_IN_ENGINES, RENAMED, run_commands
from tests.support.checkpoints import edited
from tests.support.edits import scale
from tests.support.zoo import FAMILIES


def test_the_page_has_this_familys_result(zoo, model_type, tmp_path):
    result = run_commands(model_type, zoo, tmp_path)
    assert not result.wrong
    assert page.commands_cell(result) == page.read_commands_cells()[model_type], result.refused


def test_the_page_has_every_family_and_todays_engine_rules():
    cells = page.read_commands_cells()
    assert cells.keys() == known_families().keys() == {*FAMILIES, *ONLY_IN_ENGINES, *RENAMED, *NOT_RUN}
    assert {name for name, cell in cells.items() if "wrong" in cell or "not run" in cell} == set(NOT_RUN)
    assert page.render(cells) == page.read_table(), "Run python -m tests.census FOLDER --write."
    assert page.render_trials() == page.read_trials_table(), "Run python -m tests.census FOLDER qwen3_moe --write."


def test_a_wrong_output_shows(zoo, monkeypatch, tmp_path):
    dequantize = moeconv.dequantize

    def faulty(model, output, **options):
        report = dequantize(model, tmp_path / "right", **options)
        edited(tmp_path / "right", output, scale("model.layers.0.mlp.experts.1.up_proj.weight", 2))
        return report

    monkeypatch.setattr(moeconv, "dequantize", faulty)
    assert "**wrong**: dequantize" in page.commands_cell(run_commands("qwen3_moe", zoo, tmp_path))
