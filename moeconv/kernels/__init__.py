"""FlashInfer's kernels: each one's layout, limits and call."""
