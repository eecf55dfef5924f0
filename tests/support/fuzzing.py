"""Inputs for the parsers' fuzz tests."""

import sys

from hypothesis import strategies as st

# Hypothesis's own characters take seconds to tabulate in a fresh checkout.
_CHARACTERS = (st.integers(0, 127) | st.integers(0, sys.maxunicode)).map(chr)


def spliced(*words):
    """Text made of a parser's own words and of any characters, which gets further than noise does."""
    return st.lists(st.sampled_from(words) | _CHARACTERS, max_size=8).map("".join)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | spliced("1", " "),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(spliced("role"), inner, max_size=3),
    max_leaves=5,
)
