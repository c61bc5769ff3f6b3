import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commbench.core import units
from commbench.core.errors import UsageError
from commbench.text import numbers

K, M, G = 2**10, 2**20, 2**30


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("1M..8M", [M, 2 * M, 4 * M, 8 * M]),
        ("1m..256mib:X4", [M, 4 * M, 16 * M, 64 * M, 256 * M]),
        ("1M..3M:+1M", [M, 2 * M, 3 * M]),
        ("3..20", [3, 6, 12]),
        ("4K,1.5M,1G", [4 * K, 3 * M // 2, G]),
        ("1MB, 1 MiB,1048576b", [M]),
        ("8,1K..2K", [8, K, 2 * K]),
        ([K, "2K"], [K, 2 * K]),
    ],
)
def test_sizes(text, sizes):
    assert units.parse_sizes("--sizes", text) == sizes


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("1M,,2M", "empty"),
        ("1X", "not a size"),
        ("-1M", "not a size"),
        ("nan", "not a size"),
        ("1.5", "whole number"),
        ("8M..1M", "backward"),
        ("1M..", "both ends"),
        ("0..8", "cannot start at 0"),
        ("1..8:x1", "factor above 1"),
        ("1..8:+0", "above 0"),
        ("1..8:", "step"),
        ("1..1T:+1", "limit is 1000"),
        ("1..1T:x1.00000000000000000001", "limit is 1000"),
        ("9999999T", "limit"),
    ],
)
def test_bad_sizes_name_their_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        units.parse_sizes("--sizes", text)


@given(st.text("0123456789.,:+xkKmMgib- e", max_size=14) | st.text(max_size=8))
def test_any_text_gives_sizes_or_a_usage_error(text):
    with contextlib.suppress(UsageError):
        sizes = units.parse_sizes("--sizes", text)
        assert sizes == sorted(set(sizes))
        assert sizes[0] >= 0


@given(st.integers(1, 2**44))
def test_a_printed_size_reads_back_within_its_digits(size):
    assert units.parse_size("", numbers.format_bytes(size)) == pytest.approx(size, rel=6e-4, abs=1)


def test_a_rounded_size_does_not_look_exact():
    assert [numbers.format_bytes(n) for n in (M, M - 4, 3 * M // 2, 999)] == [
        *("1 MiB", "1.000 MiB", "1.5 MiB", "999 B")
    ]


def test_times_keep_three_digits():
    times = (0.0123456, 0.99996, 2.5e-6, -0.0021)
    assert list(map(numbers.format_seconds, times)) == ["12.3 ms", "1.00 s", "2.50 us", "-2.10 ms"]


def test_links_get_one_spelling_and_native_comes_first():
    assert units.parse_links("--link", "2500Mbit,native,2.5Gbps,0.5gbit") == [
        "native",
        "2.5gbit",
        "500mbit",
    ]
    assert units.link_bit_s("2.5gbit") == 2_500_000_000


@pytest.mark.parametrize("link", ["2.5", "1gb", "0gbit", "fast"])
def test_a_link_needs_a_rate_in_bits(link):
    with pytest.raises(UsageError, match="--link"):
        units.parse_links("--link", link)


@pytest.mark.parametrize(
    "text", ["200gbit", "200 Gbit/s", "200Gb/s", "200Gbps", "25GB/s", ".2TBit"]
)
def test_an_expected_rate_in_bits_or_bytes(text):
    assert units.parse_rate("--expect", text) == 200 * 10**9


@pytest.mark.parametrize("text", ["200", "25GB", "25GBps", "25gB/s", "0gbit", "fast"])
def test_a_rate_that_could_mean_either_is_refused(text):
    with pytest.raises(UsageError, match="is not a rate"):
        units.parse_rate("--expect", text)
