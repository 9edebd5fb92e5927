"""Runs a whole model through transformers, a layer at a time."""
