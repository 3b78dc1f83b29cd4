"""Splits any nn.Module, by giving its blocks sharded tensors.

    SplitModel   the entries: ranks agree on whole inputs, and get whole outputs
    Boundary     a block's edge, where its tokens are cut
    Plan         optional hints on where to cut and gather

Where to cut is a guess, which decides only the speed. `seqweave.sharded` keeps any cut exact.
"""
