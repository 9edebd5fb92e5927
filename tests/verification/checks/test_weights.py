import pytest
import torch

import moeconv
from moeconv.numerics.backends import cpu_backend
from tests.support.weights import FORMATS


def flip_one_sign(codes, scales):
    run = codes.view(torch.uint8)[-1, 100, 8:16]
    run[(run & 0x7F).argmax()] ^= 0x80


def spoil_one_scale(codes, scales):
    scales.view(torch.uint8)[-1, -1, -1] ^= 0x08


@pytest.mark.parametrize(
    ("fmt", "fault"),
    [(name, fault) for name, fmt in FORMATS.items() for fault in (flip_one_sign, spoil_one_scale)
     if fmt.coding.scale_type or fault is flip_one_sign],
)  # fmt: skip
def test_one_bad_block_is_caught(qwen, fmt, fault, tmp_path, monkeypatch):
    def encode(*arguments, sound=cpu_backend.encode):
        fault(*(result := sound(*arguments)))
        return result

    monkeypatch.setattr(cpu_backend, "encode", encode)
    with pytest.raises(moeconv.GateError, match=r"layers.0.mlp.experts.3.\w+.weight does not decode .* bound of 0\."):
        moeconv.quantize(qwen, tmp_path / "out", format=fmt, device="cpu")
    assert not (tmp_path / "out").exists()
