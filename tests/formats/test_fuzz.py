"""A quick, seeded run of `fuzz.py`, and pickles against Python's own reading of them."""

import io
import pickle
import zipfile
from collections import Counter, OrderedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard.formats import pickles
from tests.support import fuzz
from tests.support.jobs import Job


def test_damaged_files_load_or_are_refused():
    with Job(1, backend=None) as job:
        (outcomes,) = job.run(fuzz.fuzz, 0, 1500)
    assert outcomes["refused"] > 1000 and outcomes["loaded"] > 50


def defuse(rank, folder):
    for number, bomb in enumerate(fuzz.bombs()):
        with zipfile.ZipFile(file := folder / "m.pt", "w") as archive:
            archive.writestr("m/data.pkl", bomb)
        (folder / ".metadata").write_bytes(bomb)
        assert (fuzz.outcome(file), fuzz.outcome(folder)) == ("refused", "refused"), number


def test_pickles_that_would_explode_are_refused_quickly(tmp_path):
    with Job(1, backend=None) as job:
        job.run(defuse, tmp_path)


ATOMS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
)
KEYS = st.recursive(ATOMS, lambda keys: st.tuples(keys, keys) | st.frozensets(keys), max_leaves=4)
VALUES = st.recursive(
    KEYS | st.sets(KEYS) | st.complex_numbers(allow_nan=False) | st.builds(Counter, st.text()),
    lambda values: (
        st.lists(values)
        | st.dictionaries(KEYS, values)
        | st.dictionaries(KEYS, values).map(OrderedDict)
    ),
    max_leaves=10,
)


@pytest.mark.parametrize("protocol", [1, 2, 4, 5])
@given(VALUES)
def test_plain_values_are_read_as_pickle_reads_them(protocol, value):
    found = pickles.load(io.BytesIO(pickle.dumps([value, value], protocol)))[0]
    assert found == [value, value] and type(found[0]) is type(value)
