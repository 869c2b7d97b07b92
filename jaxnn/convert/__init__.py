"""From a JAX function to either format, and from one format to the other."""
