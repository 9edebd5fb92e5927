import json

from tests.support.commands import run


def test_a_quantized_checkpoint(converted):
    found = json.loads(run("inspect", converted("nvfp4"), "--json").stdout)
    assert found["family"] == "qwen3_moe"
    assert found["formats"] == ["nvfp4"]
    assert found["dialect"] == "modelopt"
    assert found["experts"] == 4
    bits = {part["weights"]: part["bits_per_weight"] for part in found["parts"]}
    assert bits["routed experts"] == 4.502


def test_a_packed_checkpoint(converted):
    packed = converted("mxfp8", kernel="cutile", arch="sm90", packed=True)
    assert "packed" in run("inspect", packed).stdout
    assert json.loads(run("inspect", packed, "--json").stdout)["dialect"] == "packed"
