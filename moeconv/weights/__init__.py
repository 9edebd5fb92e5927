"""A checkpoint seen as a model: its weights, read into the two in-memory types and written from them."""
