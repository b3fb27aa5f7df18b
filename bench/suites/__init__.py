"""One module for each suite. Its `run(settings)` yields tables as they are finished."""
