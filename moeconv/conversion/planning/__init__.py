"""Decides each output tensor's name, shape and offset, from headers alone. It imports no torch."""
