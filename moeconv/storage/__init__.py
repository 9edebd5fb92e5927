"""Checkpoints as files: safetensors, the Hub and the output folder. Everything read is untrusted."""
