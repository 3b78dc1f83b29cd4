"""FlexAttention's masks and score functions, as a kernel for the one schedule.

formulas   a mask_mod or score_mod as it stood at the call
tables     a BlockMask as a table of blocks, and as the pattern that the planner reads
tilings    one kernel call's part of a table, or of a band
strips     attends to a tiling with ordinary kernels, on any device
compiled   attends to it with torch's compiled FlexAttention
kernel     joins them
"""
