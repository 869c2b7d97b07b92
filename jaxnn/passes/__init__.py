"""Transformations of a graph and its weights, each with its own rules for the types of op."""
