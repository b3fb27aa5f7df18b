"""The custom ops, and running a call from its spec."""
