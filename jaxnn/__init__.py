"""Shipped models as differentiable JAX: run them, fine-tune them and write them back."""

import lazy_loader

# Each name of __init__.pyi is imported when it is first used, so `jaxnn --help` needs no JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
