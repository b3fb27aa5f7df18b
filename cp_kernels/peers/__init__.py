"""The ranks of one mesh as a team: their process groups, their checks, and recovery from an error."""
