"""Making a net faster: `optimize` keeps its results, and `prune` trades some for speed."""
