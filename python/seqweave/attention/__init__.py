"""Sequence-parallel attention: its arguments, the schedule and the local kernels."""
