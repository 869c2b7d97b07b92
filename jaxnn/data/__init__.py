"""Photos, sounds, arrays and labels in files, and the datasets of them."""
