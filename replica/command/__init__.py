"""What the three commands share: options, errors and logs."""
