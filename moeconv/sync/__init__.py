"""Quantizes a trainer's tensors as they stream by, on their own device."""
