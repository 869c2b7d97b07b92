"""From a JAX function to any format, and from one format to another."""
