"""Fine-tuning: the loop, its checkpoints, and folders of images."""
