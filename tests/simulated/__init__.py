"""Tests on the simulated GPUs of `tests.simulator`."""
