from pathlib import Path

from moeconv.verification.checkpoint.findings import Findings, finding_kinds


def test_every_code_is_documented():
    page = (Path(__file__).parents[3] / "docs" / "verify.md").read_text()
    assert [code for code in finding_kinds() if f"`{code}`" not in page] == []


def test_findings_with_one_code_merge():
    findings = Findings()
    for expert in reversed(range(12)):
        findings.add("not-finite", f"experts.{expert}", f"Expert {expert} holds a NaN.")
    findings.add("not-finite", "experts.0", "A later detail.")
    (finding,) = findings.judged_by(["vllm"])
    assert finding.count == 12
    assert finding.tensors == [f"experts.{expert}" for expert in range(10)]
    assert finding.detail == "Expert 0 holds a NaN."


def test_there_is_no_finding_without_a_name_or_an_engine():
    findings = Findings()
    findings.add("not-finite", [], "No tensor has it.")
    findings.add("not-finite", "lm_head", "No engine minds.", engines=[])
    assert findings.judged_by(["vllm"]) == []
