"""Runs a checkpoint through transformers, with one layer's weights in memory at a time."""
