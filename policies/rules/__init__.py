"""The policies, by name."""
