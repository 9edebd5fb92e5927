"""Number formats, and the arithmetic that encodes, decodes and measures them."""
