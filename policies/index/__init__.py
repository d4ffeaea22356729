"""What each target has cached."""
