"""The public calls, which check their arguments."""
