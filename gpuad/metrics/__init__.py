"""Image-level, pixel-level and region-level evaluation metrics."""
