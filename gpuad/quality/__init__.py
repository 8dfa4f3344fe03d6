"""Image quality checks: invalid frames, drift and near-duplicates."""
