import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshplan.models.base.errors import InputError
from meshplan.models.base.scalars import parse_bool, parse_count, parse_real

seeded = settings(derandomize=True, deadline=None, database=None)


def read(parse, value, **options):
    notes = []
    return parse(value, notes.append, **options), bool(notes)


@pytest.mark.parametrize(
    "value", [1024, 1024.0, " 1024 ", "'1024'", "1,024", "1_024", "1 024", "1\u202f024", "1'024", "1024.0",
              "1024,00", "1.024e3", "+1024", "1,024.00", "\uff11\uff10\uff12\uff14"]
)  # fmt: skip
def test_spellings_of_a_count(value):
    assert read(parse_count, value) == (1024, False)


@pytest.mark.parametrize(
    "value", [14.8e12, "14.8e12", "1.48E+13", "1,48E+13", "14.8T", "14.8 t", "14,8T", "14800B",
              "14.8 trillion", "14.800.000.000.000"]
)  # fmt: skip
def test_spellings_of_a_token_count(value):
    assert read(parse_count, value, binary=False) == (14_800_000_000_000, False)


def test_ambiguous_counts_say_what_they_were_taken_as():
    assert read(parse_count, "8k") == (8192, True)
    assert read(parse_count, "1M") == (2**20, True)
    assert read(parse_count, "1,500B", binary=False) == (1500 * 10**9, True)


@pytest.mark.parametrize(
    "value", ["1.024", "8.000", "024", "1,02,4", "8 16", "1:30", "0x10", "8 GB", "1e999999", "nan", "", ".",
              True, 2.5, float("inf"), [8], None]
)  # fmt: skip
def test_what_is_no_count(value):
    with pytest.raises(InputError):
        read(parse_count, value)


@pytest.mark.parametrize("value", [2.5, "2.5", "2,5", "2,50", "2.500", "$2.50", "2,50 \u20ac", "250%", "25e-1"])
def test_spellings_of_a_real(value):
    assert read(parse_real, value) == (2.5, False)


def test_three_digits_after_a_comma_need_evidence():
    with pytest.raises(InputError, match=r"ambiguous.*Write 2\.4000 or 2400"):
        read(parse_real, "2,400")
    assert read(parse_real, "2,400", thousands=True) == (2400, True)
    assert read(parse_real, "2,400", decimal_mark=",") == (2.4, False)
    assert read(parse_real, "0,950") == (0.95, False)
    assert read(parse_count, "4.096", decimal_mark=",") == (4096, False)


def test_truth_values():
    assert all(parse_bool(value) is True for value in (True, 1, " Yes", "ON", "TRUE", "y"))
    assert all(parse_bool(value) is False for value in (False, 0, "No", "off", "'false'"))
    with pytest.raises(InputError, match="expected true or false"):
        parse_bool(2)


@seeded
@given(st.integers(0, 10**18), st.sampled_from([",", "_", " ", "\u00a0", "'", ""]))
def test_grouping_never_changes_a_count(number, separator):
    assert read(parse_count, f"{number:,}".replace(",", separator))[0] == number


@seeded
@given(st.floats(0, 1e12), st.sampled_from(".,"))
def test_a_printed_real_reads_back_with_either_mark(number, mark):
    assert read(parse_real, repr(number).replace(".", mark), decimal_mark=mark)[0] == number
