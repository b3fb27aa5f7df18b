"""The language-modelling head and its losses, on each rank's own tokens."""
