"""What kvroute keeps in Redis: the format, and its writer and reader."""
