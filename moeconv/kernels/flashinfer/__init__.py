"""Calls FlashInfer's kernels."""
