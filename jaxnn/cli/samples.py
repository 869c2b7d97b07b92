"""The files of inputs that a command is given."""

from jaxnn.tasks.samples import Samples, expanded, for_inputs, output_error, samples_and_dataset

__all__ = ["Samples", "expanded", "for_inputs", "output_error", "samples_and_dataset"]
