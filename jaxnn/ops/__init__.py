"""One declaration for each operation of each file format."""
