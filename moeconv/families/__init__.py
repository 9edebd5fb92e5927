"""Where each model keeps its experts, and what they compute."""
