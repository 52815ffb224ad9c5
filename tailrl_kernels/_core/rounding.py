"""The rule that tells rounding from signal. Dividing by a batch's scale would make them look alike.

It is applied to each group by itself, in the back ends' kernels for `combine_rewards`, and the
adapters ask those. csrc/ gets these numbers from here when it is built.

1. A reward function's *noise* in a group is a share of its largest magnitude there: float32's if
   that type holds the lowest and the highest reward, since they then came from it, else float64's.
2. Whole numbers that differ are counts, so the noise is capped wherever a number could be one.
3. A function *varies* in a group if its range there is above its noise. Otherwise it is constant.
4. Functions that vary may cancel in their sum. The sum is constant if it stays within their added
   noise, and within a small share of each one's range. Without that second condition, the noise of
   a function that barely varies could hide all the signal of another.
"""

ROUNDING_FLOAT32 = 1e-6
ROUNDING_FLOAT64 = 2e-15
ROUNDING_CAP = 0.25
ROUNDING_CAPPED_UP_TO = 9007199254740992.0  # 2^53, up to which float64 holds every whole number.
ROUNDING_LEFT_BY_CANCELLING = 0.0625
