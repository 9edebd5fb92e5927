"""A model's expected skeleton: the name and shape of each tensor of its language model, as its config implies."""
