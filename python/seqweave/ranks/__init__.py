"""Keeps a group's ranks in step: they agree before data moves, and they fail together."""
