"""Quantizes with the help of text: measured input scales, and rounding that keeps each layer's outputs."""
