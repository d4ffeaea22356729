"""Traffic, defined once for live and simulated runs."""
