"""An estimator with its options, as the adapters and `evaluation.preview` apply it."""
