"""Derives a family's skeleton from transformers, by building its model without weights under many configs.

`sampling` varies the config, `arithmetic` records which formulas the model's code works out, and `rules` keeps those
formulas and conditions that hold in every sample.
"""
