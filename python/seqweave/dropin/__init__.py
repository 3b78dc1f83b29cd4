"""Modules that stand in for other projects' parallel helper files, name for name."""
