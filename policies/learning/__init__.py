"""What a pool learns from its own traffic: speeds, reply lengths and how conversations return."""
