"""What is known of each compiled variant of a kernel: whether it has been checked, and passed."""

from threading import get_ident


class Variant:
    """One compiled version of a kernel, on one device."""

    def __init__(self, is_unchecked: bool) -> None:
        self.is_unchecked = is_unchecked
        self.fault = ""  # The error's message, if it failed its check.

    def note_launch(self) -> None:
        """Adds an unchecked variant to this thread's list, or refuses to run a faulty one."""
        if self.fault:
            raise RuntimeError(self.fault)
        launched.setdefault(get_ident(), set()).add(self)


# By thread, the unchecked variants that its current call has launched. It is nearly always empty.
launched: dict[int, set[Variant]] = {}


def take_launched() -> set[Variant]:
    """Returns this thread's unchecked variants, and starts its list afresh."""
    return launched.pop(get_ident(), set())
