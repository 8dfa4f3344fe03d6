"""End-to-end workflows, such as predict, watch, export, evaluate, sweep and parity."""
