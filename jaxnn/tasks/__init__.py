"""For each kind of model: preprocessing, decoding, datasets and pictures."""
