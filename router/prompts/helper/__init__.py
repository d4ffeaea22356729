"""A process for the work that would hold the GIL for too long, or that must be stoppable."""
