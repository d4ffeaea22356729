"""Workloads, the load client, the engine model, reports and benchmarks."""
