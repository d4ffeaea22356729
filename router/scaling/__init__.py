"""Runs `policies.scaling` in the router: its metrics, warm-up requests and pod annotations."""
