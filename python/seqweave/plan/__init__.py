"""Who computes what, what travels, and in which order. Pure integers: no tensor, no group."""
