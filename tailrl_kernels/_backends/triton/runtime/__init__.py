"""What all kernels share: launching, checking, and handing groups to programs."""
