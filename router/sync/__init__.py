"""What a router learns from outside: what replicas have cached, and what the other routers are doing."""
