"""Measures a quantized model against its source: on text, and on tasks."""
