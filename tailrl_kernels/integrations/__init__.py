"""Adapters for trainers. Importing this package imports none of the trainers."""
