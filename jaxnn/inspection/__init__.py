"""Summaries, verification, what a runtime offers, and timing. Importing it imports no JAX."""
