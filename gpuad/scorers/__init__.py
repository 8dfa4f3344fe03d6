"""Scorers: models of normal features, which assign an anomaly score to each patch."""
