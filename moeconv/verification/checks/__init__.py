"""The weight check and the kernel check, which weights pass before they are written."""
