"""Carries out a plan: reads, quantizes, checks, writes and journals each piece of work."""
