"""Shared memory, the rings on it, and the control plane. Imports no torch."""
