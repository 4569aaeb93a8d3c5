"""What a method must offer the drivers, and what all methods share."""
