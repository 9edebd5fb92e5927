"""Carries out a plan: read, quantize, check, write."""
