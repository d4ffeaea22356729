"""What runs beside an engine: launching it, reading its events and publishing them."""
