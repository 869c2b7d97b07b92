"""A JAX function as a graph of any format.

`interpreter` reads the jaxpr into expressions, which `algebra` keeps in a simple form.
`activations`, `normalizers`, `resampling` and `dilation` find the layers among them.
A format's `Emitter` writes those.
"""
