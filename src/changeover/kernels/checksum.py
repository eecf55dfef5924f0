"""What the checksum of a copy is. The Triton kernels and host.c compute the same number as this file.

Take the copy's rows in order, in the target's dtype, and pad each with zeros to whole little-endian 32-bit
words. Word k has the key (2k + 1) * KEY, modulo 2**32. The key is added to it, and the result goes through an
xor-shift, a multiplication and another xor-shift, in 32 bits. The checksum is the sum of each result times
its key, modulo 2**64. So parts can be summed apart, in any order.

Each step on a word can be undone and no key is 0, so any change within one word changes the checksum. The
mixing isn't linear and depends on the place, so a wider change, however regular, goes unseen only if
unrelated 64-bit products happen to cancel. That isn't proved, and it is no defence against a forger.
"""

import numpy as np

from changeover.layout.records import itemsize
from changeover.plan.copies import Copy

KEY, FACTOR = 0x9E3779B1, 0x7FEB352D
"""The golden ratio, and the first multiplier of Chris Wellons's hash lowbias32."""

_EXPONENTS = {
    "float64": 0x7FF00000,
    "float32": 0x7F800000,
    "bfloat16": 0x7F807F80,
    "float16": 0x7C007C00,
    "float8_e5m2": 0x7C7C7C7C,
    "float8_e4m3fn": 0x7F7F7F7F,
}


def exponents(dtype: str) -> int:
    """The bits of a word that are all set in an element which isn't finite. Adding the lowest of each run
    then carries out of it. The low half of a float64 may look like that too."""
    return _EXPONENTS.get(dtype, 0)


def per_word(copy: Copy) -> int:
    return max(4 // itemsize(copy.target.dtype), 1)


def words_in(copy: Copy, elements: int) -> int:
    return -(-elements * itemsize(copy.target.dtype) // 4)


def of_words(words: np.ndarray, first: int, mask: int) -> tuple[int, bool]:
    """The share of the words from number `first` on, and whether any has a whole run of `mask` set."""
    keys = np.arange(2 * first + 1, 2 * (first + len(words)), 2, dtype=np.uint32) * np.uint32(KEY)
    mixed = keys + words
    mixed = (mixed ^ mixed >> 16) * np.uint32(FACTOR)
    total = int((mixed ^ mixed >> 15).astype(np.uint64) @ keys.astype(np.uint64))
    carries = np.bitwise_or.reduce((words & np.uint32(mask)) + np.uint32(mask & ~(mask << 1)))
    return total, bool(int(carries) & mask << 1 & ~mask)
