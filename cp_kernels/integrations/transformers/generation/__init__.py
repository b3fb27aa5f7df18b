"""`generate`, and a cache of which each rank keeps its share."""
