"""What the router counts, and its Prometheus form."""
