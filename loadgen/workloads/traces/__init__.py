"""Readers for recorded traffic."""
