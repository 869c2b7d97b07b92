"""Transformations of a graph and its weights."""
