import pytest

from moeconv import MoeconvError
from moeconv.evaluation import significance


@pytest.mark.parametrize(("samples", "drop", "margin"), [(4096, 2.747, 1.817), (1319, 4.841, 3.203)])
def test_the_unpaired_test(samples, drop, margin):
    just_above = significance.unpaired("task", "acc", [80 - margin + 0.01] * samples, 80)
    just_below = significance.unpaired("task", "acc", [80 - margin - 0.01] * samples, 80)
    assert just_above.detectable_drop == pytest.approx(drop, abs=5e-4)
    assert just_above.threshold == pytest.approx(80 - margin, abs=5e-4)
    assert just_above.passed
    assert not just_below.passed


def test_the_paired_test_sees_what_the_unpaired_cannot():
    source = [100] * 700 + [0] * 300
    worse = [0] * 20 + [100] * 685 + [0] * 295
    assert significance.unpaired("task", "acc", worse, 70).passed
    assert not significance.paired("task", "acc", worse, source).passed
    assert significance.paired("task", "acc", source, source).detectable_drop > 0


def test_tests_that_could_not_fail_are_refused():
    with pytest.raises(MoeconvError, match=r"reference score .* is 0"):
        significance.unpaired("task", "acc", [0] * 1000, 0)
    with pytest.raises(MoeconvError, match="even a score of zero would pass"):
        significance.unpaired("task", "acc", [100] * 8, 40)
    with pytest.raises(MoeconvError, match="even a score of zero would pass"):
        significance.paired("task", "acc", [0] * 50, [100] * 2 + [0] * 48)
