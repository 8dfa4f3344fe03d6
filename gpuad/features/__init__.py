"""Extractors: from pixels to the features that the scorers take."""
