"""Times a checkpoint's own MoE layer on each kernel."""
