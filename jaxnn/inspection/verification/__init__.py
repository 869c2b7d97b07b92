"""Comparing a net, blob by blob, with its runtime, another model or recorded activations."""
