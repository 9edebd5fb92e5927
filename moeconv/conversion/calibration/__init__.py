"""Runs text through the model, to measure input scales and to fit 4-bit experts."""
