"""Sizing a fleet, and keeping its caches warm while it changes."""
