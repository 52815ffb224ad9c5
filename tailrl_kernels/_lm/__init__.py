"""What tailrl_kernels.lm and the trainers share to measure a language model."""
