"""Benchmarks. Each comparison times gpuad and its baseline in one run, and prints the ratio."""
