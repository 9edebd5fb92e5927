"""Judges a checkpoint from any tool: its structure, its values, and its agreement with a source."""
