"""The scheduling suite: `cache_aware` against the best peer rule, in simulation."""
