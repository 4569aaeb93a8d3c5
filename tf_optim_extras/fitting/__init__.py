"""Error bars for fitted unknowns."""
