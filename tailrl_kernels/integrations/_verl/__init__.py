"""What the plug-in adds to verl, beyond its estimator hook."""
