"""Benchmarks of kvroute's own cost."""
