"""A checkpoint seen as a model: its family, its layers and its weights."""
