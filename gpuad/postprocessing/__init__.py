"""From patch scores to image scores, anomaly maps, verdicts and defect regions."""
