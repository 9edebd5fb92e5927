"""FlashInfer's kernels, with one module for each provider.

Planning reads the providers' table rows, so those modules import torch and FlashInfer only inside their functions.
"""
