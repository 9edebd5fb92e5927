"""The weight check stops a conversion in which the encoder gets a single block wrong."""

import pytest
import torch

import moeconv
from moeconv.numerics.backends import cpu_backend
from tests.support.weights import FORMATS

WITH_BLOCK_SCALES = [name for name, fmt in FORMATS.items() if fmt.coding.block]


def flip_one_sign(codes, scales):
    run = codes.view(torch.uint8)[-1, 100, 8:16]
    run[(run & 0x7F).argmax()] ^= 0x80


def spoil_one_scale(codes, scales):
    scales.view(torch.uint8)[-1, -1, -1] ^= 0x08


@pytest.mark.parametrize(
    ("fmt", "fault"),
    [*((fmt, flip_one_sign) for fmt in FORMATS), *((fmt, spoil_one_scale) for fmt in WITH_BLOCK_SCALES)],
)
def test_one_bad_block_is_caught(qwen, fmt, fault, tmp_path, monkeypatch):
    correct_encode = cpu_backend.encode

    def faulty_encode(*arguments):
        codes, scales = correct_encode(*arguments)
        fault(codes, scales)
        return codes, scales

    monkeypatch.setattr(cpu_backend, "encode", faulty_encode)
    with pytest.raises(moeconv.GateError, match=r"layers.0.mlp.experts.3.\w+.weight does not decode .* further off"):
        moeconv.quantize(qwen, tmp_path / "out", format=fmt, device="cpu")
    assert not (tmp_path / "out").exists()
