"""Atomic output files, the model file format, and migrations from earlier file formats."""
