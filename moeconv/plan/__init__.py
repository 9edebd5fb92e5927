"""Decides every output tensor, its place and the config, from headers alone."""
