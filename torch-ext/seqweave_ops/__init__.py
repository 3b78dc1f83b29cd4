"""seqweave's primitives, with no autograd: collectives behind handles, and pack kernels."""
