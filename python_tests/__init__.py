import os

os.environ["DO_NOT_TRACK"] = "1"  # TRL and Axolotl would report each trainer that a test makes.
