"""A JAX function as a graph of either format.

`interpreter` reads the jaxpr into expressions, which `algebra` keeps in a simple form. `patterns`
and `activations` find the layers among them, and a format's `Emitter` writes those.
"""
