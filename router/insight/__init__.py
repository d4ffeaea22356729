"""What the router can tell an operator about their traffic."""
