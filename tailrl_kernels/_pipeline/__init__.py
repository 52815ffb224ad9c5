"""From a batch of rewards to advantages and metrics, for the adapters and for `evaluation`."""
