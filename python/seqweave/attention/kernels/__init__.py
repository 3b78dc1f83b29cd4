"""Local attention kernels: what runs on one rank's heads."""
