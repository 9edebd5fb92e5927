"""Writes a checkpoint: `quantize`, `convert`, `dequantize`, `pack`, `unpack`, and weight updates for RL."""
