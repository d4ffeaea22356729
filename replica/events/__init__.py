"""An engine's cache events: receiving them, and turning them into index updates."""
