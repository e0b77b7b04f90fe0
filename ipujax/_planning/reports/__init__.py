"""What prints and draws."""
