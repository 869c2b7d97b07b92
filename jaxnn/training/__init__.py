"""Fine-tuning: the loop, and what it needs."""
