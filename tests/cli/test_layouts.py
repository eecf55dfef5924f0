import pytest
from hypothesis import given
from hypothesis import strategies as st

from changeover.cli.layouts import parse_layout
from changeover.errors import ChangeoverError
from tests.support.fuzzing import spliced

KINDS = {"fsdp": ["dp", "tp"], "plain": []}


@pytest.mark.parametrize(
    ("text", "canonical", "ranks"),
    [
        ("fsdp:dp=2", "fsdp:dp=2,tp=1", 2),
        (" FSDP : TP = 3, dp=2, ", "fsdp:dp=2,tp=3", 6),
        ("fsdp", "fsdp:dp=1,tp=1", 1),
        ("plain:", "plain", 1),
    ],
)
def test_accepted(text, canonical, ranks):
    layout = parse_layout(text, KINDS, "--trainer")
    assert (str(layout), layout.ranks) == (canonical, ranks)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "unknown kind"),
        ("dp=2", "unknown kind 'dp=2'"),
        ("fsdp:pp=2", "no dimension 'pp'"),
        ("fsdp:dp=2,dp=2", "twice"),
        ("fsdp:dp", "whole number"),
        ("fsdp:dp=0", "whole number"),
        ("fsdp:dp=1.5", "whole number"),
        ("fsdp:dp=" + "9" * 5000, "whole number"),
        ("fsdp:dp=16,tp=8", "128 processes"),
    ],
    ids=lambda value: value[:20],
)
def test_refused_with_the_forms_that_work(text, cause):
    with pytest.raises(ChangeoverError, match=rf"^--trainer .*{cause}.*Write fsdp:dp=N,tp=N or plain\.$"):
        parse_layout(text, KINDS, "--trainer")


@given(st.sampled_from(["", "fsdp:", "FSDP:DP="]), spliced("dp=", "tp=", "2", "64", "0", ",", " ", "²", "٣"))
def test_any_text_gives_a_layout_that_reads_back_or_our_error(start, rest):
    try:
        layout = parse_layout(start + rest, KINDS, "--trainer")
    except ChangeoverError as error:
        assert str(error).startswith("--trainer")
    else:
        assert 1 <= layout.ranks <= 64 and parse_layout(str(layout), KINDS, "--trainer") == layout
