"""Convolutions and recurrences, which are split by heads."""
