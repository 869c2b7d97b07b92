"""Families of heads. Each module has `readings`, which gives all of its kind that fit a model."""
