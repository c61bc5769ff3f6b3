from functools import reduce

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from commbench.benchmarks.collectives.compute import distribute
from commbench.benchmarks.collectives.patterns import PERIOD, CheckData
from commbench.core.collective import DTYPES, FLOAT8_TYPES, OPS

CPU = torch.device("cpu")
STEP = {"sum": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}


def written(data, rank, length, offset=0):
    tensor = torch.zeros(length, dtype=data.torch_dtype)
    data.sent_by(rank).writer(tensor, offset)()
    return tensor


@given(
    st.sampled_from(list(DTYPES)),
    st.sampled_from(OPS),
    st.sampled_from([1, 2, 3, 7, 8, 33, 130]),
    st.randoms(use_true_random=False),
)
def test_reduction_in_the_dtype_matches_in_any_order(dtype, op, ranks, random):
    if op == "avg" and (dtype in FLOAT8_TYPES or not DTYPES[dtype].floating):
        op = "sum"
    data = CheckData(dtype, op, ranks, CPU)
    sent = [written(data, rank, 500, offset=PERIOD - 100) for rank in range(ranks)]
    random.shuffle(sent)
    if op == "avg":
        # Gloo divides last; NCCL scales first.
        outcomes = [reduce(torch.add, sent) / ranks, reduce(torch.add, (s / ranks for s in sent))]
    elif dtype in FLOAT8_TYPES:
        # NCCL computes in 16 bits, and rounds after each step.
        outcomes = [reduce(lambda a, b: STEP[op](a.half(), b.half()).to(a.dtype), sent)]
    else:
        outcomes = [reduce(STEP[op], sent)]
    for outcome in outcomes:
        assert data.reduced().mismatch(outcome, PERIOD - 100) is None
        assert (outcome.double() > 0).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("op", ["sum", "prod"])
@pytest.mark.parametrize("ranks", [2, 5, 60])
def test_any_missing_rank_shows(dtype, op, ranks):
    data = CheckData(dtype, op, ranks, CPU)
    sent = [written(data, rank, 256) for rank in range(ranks)]
    for missing in range(ranks):
        assert data.reduced().mismatch(reduce(STEP[op], sent[:missing] + sent[missing + 1 :]))


@given(st.integers(1, 3 * PERIOD), st.integers(0, 10**9), st.floats(0, 1), st.booleans())
def test_one_bad_element_is_found_and_named(length, offset, where, nan):
    data = CheckData("float32", None, 2, CPU)
    tensor = written(data, 1, length, offset)
    assert data.sent_by(1).mismatch(tensor, offset) is None
    index = int(where * (length - 1))
    tensor[index] = float("nan") if nan else tensor[index] - 1
    assert data.sent_by(1).mismatch(tensor, offset).startswith(f"element {index} is")


def test_data_from_another_rank_or_place_is_wrong():
    data = CheckData("int8", None, 2, CPU)
    assert data.sent_by(0).mismatch(written(data, 1, 64))
    assert all(data.sent_by(0).mismatch(written(data, 0, 64, 2**power)) for power in range(30))


@given(st.integers(1, 10**6), st.lists(st.integers(1, 10**6), min_size=1, max_size=50))
def test_compute_work_is_the_same_however_it_is_cut(products, lengths):
    shares = distribute(products, lengths)
    assert sum(shares) == products
    for share, length in zip(shares, lengths, strict=True):
        assert abs(share - products * length / sum(lengths)) <= 1
