"""What others read about a checkpoint: its model card and its report page."""
