"""How one rank numbers a group's calls, and what it remembers of those that failed. No I/O.

Calls pair by their numbers. That is right as long as every rank's program has taken the same way,
which an exception on only some ranks puts in doubt. So each vote compares a digest of the failures,
and ranks whose digests differ can make no more calls until a barrier starts a new generation.
"""

from __future__ import annotations

import xxhash

_GENERATION_SHIFT = 32


class History:
    def __init__(self) -> None:
        self.number = 0  # of the last call that was begun
        self.settled = 0  # up to this call, another rank's failure is no news
        self.digest = 0
        self.doubt = ""  # why this rank may have skipped a call
        self.epoch = 0  # counts failures that may have left a transport in mid-message
        self._is_open = False

    def start_generation(self, generation: int) -> None:
        """Forgets the past, unless that was done for this generation already."""
        if generation > self.number >> _GENERATION_SHIFT:
            self.number = self.settled = generation << _GENERATION_SHIFT
            self.epoch += self._is_open
            self.digest, self.doubt, self._is_open = 0, "", False

    def forget_failures(self) -> None:
        """For barriers, which pair with the others' next one whatever became of the last."""
        self.digest, self._is_open = 0, False
        self.settled = self.number

    def begin(self) -> None:
        if self._is_open:
            self.doubt = "an earlier call was cut off"
            self.epoch += 1
        self.number += 1
        self._is_open = True

    def succeed(self) -> None:
        self._is_open = False

    def fail(self, label: str) -> None:
        """`label` is empty if the ranks have met in the call, and so know that it is one call."""
        self.digest = xxhash.xxh3_64_intdigest(f"{self.digest} {self.number} {label}".encode())
        self.settled, self._is_open = self.number, False

    def pass_over(self, number: int) -> None:
        """Counts as failed a call that other ranks made while this one was in another."""
        self.start_generation(number >> _GENERATION_SHIFT)
        if number > self.number:
            self.number = number
            self.fail("")
