"""Finds the faults of any tool's checkpoint."""
