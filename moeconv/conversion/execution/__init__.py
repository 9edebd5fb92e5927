"""Carries out a plan: reads, quantizes, checks, writes and journals each work item, and publishes the result."""
