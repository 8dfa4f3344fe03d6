"""Readers for labeled datasets on disk, and a generator of synthetic datasets."""
