"""What tailrl_kernels.distributed exchanges between ranks."""
