"""Transformations of a graph and its weights, which know its ops by their forms alone."""
