"""Measures capacity beside Cinder, Placement and Watcher. docs/benchmarks.md has the method."""
