"""What the checksum of a copy is. The Triton kernels and host.c compute the same number as this file.

Take the copy's rows in order, in the target's dtype, and pad each with zeros to whole little-endian 32-bit
words. Word k is added to k * KEY, and the result goes through three xor-shifts with two multiplications
between them. The checksum is the sum of these, with those of odd k shifted up by 32 bits, modulo 2**64. So
parts can be summed apart, in any order.

Each step on a word can be undone, so any change within one word changes the checksum. The mixing isn't linear
and depends on the place, so a wider change, however regular, goes unseen only by chance: about once in 2**32
if it is confined to words of one parity, and otherwise once in 2**64. It is no defence against a forger.
"""

import numpy as np

from changeover.layout.records import itemsize
from changeover.plan.copies import Copy

KEY, FIRST, SECOND = 0x9E3779B1, 0x7FEB352D, 0x846CA68B
"""The golden ratio, and the multipliers that Chris Wellons found to have the least bias for these shifts."""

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
    mixed = np.arange(first, first + len(words), dtype=np.uint32) * np.uint32(KEY) + words
    for shift, factor in ((16, FIRST), (15, SECOND)):
        mixed ^= mixed >> shift
        mixed *= np.uint32(factor)
    mixed ^= mixed >> 16
    even, odd = (int(mixed[(first + parity) % 2 :: 2].sum(dtype=np.uint64)) for parity in (0, 1))
    carries = np.bitwise_or.reduce((words & np.uint32(mask)) + np.uint32(mask & ~(mask << 1)))
    return (even + (odd << 32)) % (1 << 64), bool(int(carries) & mask << 1 & ~mask)
