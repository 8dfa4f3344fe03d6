"""The steps of a fit: screening, extraction, scorer fits, cross-validation, calibration."""
