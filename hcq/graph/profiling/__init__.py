"""Timing work on the GPU."""
