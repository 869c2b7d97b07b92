"""A search among the other passes for the best file within a budget."""
