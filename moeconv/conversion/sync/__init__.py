"""Quantizes a trainer's weights for an engine, on the device."""
