"""Files to a graph and its weights, and back."""
