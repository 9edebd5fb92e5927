"""Where each kind of model keeps its experts, and what they compute."""
