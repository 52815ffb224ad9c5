"""Development commands that the Makefile and CI run."""
