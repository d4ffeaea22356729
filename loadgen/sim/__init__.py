"""Runs the shipped policies against modelled engines, in simulated time."""
