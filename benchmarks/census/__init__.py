"""A census of diffusers' transformers and VAEs, each built tiny with random weights."""
