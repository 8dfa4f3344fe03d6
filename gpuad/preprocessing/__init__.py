"""The transform from a source image to a model's input, and back."""
