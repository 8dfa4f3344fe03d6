"""Numerical routines, written once against the array API. They take and return arrays."""
