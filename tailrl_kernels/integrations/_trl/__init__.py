"""The trainers that tailrl_kernels.integrations.trl exports."""
