"""Fused GPU kernels: their layouts, their limits, how to call them, and checkpoints that are packed for them."""
