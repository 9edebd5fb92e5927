"""Times fused kernels, and tunes them with FlashInfer's autotuner."""
