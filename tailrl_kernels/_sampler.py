"""Where pickles from release 0.1.0 look for this class."""

from ._api.sampler import RetentionSampler

__all__ = ["RetentionSampler"]
