"""TFLite Micro, as a model of what it allocates. Nothing here needs that runtime."""
