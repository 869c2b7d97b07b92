"""A net's Flax variables: their types, and those that LoRA and BatchNorm add to a file's own."""
