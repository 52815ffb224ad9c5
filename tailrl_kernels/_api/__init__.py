"""The public functions and the sampler, a file per topic."""
