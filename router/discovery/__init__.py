"""Finding replicas as they come and go: Kubernetes pods by label, and the addresses of DNS names."""
