"""What every layer shares: argument checks, bad values, limits, layouts and types."""
