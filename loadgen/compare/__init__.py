"""One workload through several policies or routers."""
