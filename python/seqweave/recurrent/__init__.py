"""Recurrent and convolution layers. States pass between ranks, and tokens stay where they are.

api          `scan`, and the check of its arguments
segments     where the ranks' runs and the documents cut the sequence; pure integers
carry        summarize each segment, pass the summaries on, finish from the state before
prefix       that state, from the summaries of all ranks
ties         the same backward on all ranks, however few their tokens
recurrences  the summaries of known layers, each around the caller's own kernel
packing      several documents in one call of such a kernel
"""

from seqweave.recurrent.api import scan
from seqweave.recurrent.recurrences import convolution, delta_rule, mamba1, mamba2
from seqweave.recurrent.summary import Summary

__all__ = ["Summary", "convolution", "delta_rule", "mamba1", "mamba2", "scan"]
