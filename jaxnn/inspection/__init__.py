"""Summaries, verification, the real runtimes and timing. Importing it imports no JAX."""
