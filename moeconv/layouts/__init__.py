"""The invertible steps that turn canonical weights into a kernel's bytes."""
