"""Runnable examples. Start them from the repository root, as `python -m examples.NAME`."""
