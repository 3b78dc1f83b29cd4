"""Benchmarks of seqweave, and the modules that they share."""
