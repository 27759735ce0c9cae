import io
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of

from mno_ext.data import Dataset, load_data, save_data
from mno_ext.data.formats import arrays

ARRAYS = {"alpha": np.eye(3), "u": np.ones((3, 4)), "x": np.ones((5, 1)), "y": np.ones((3, 5))}
PROPERTY = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "data.npz"


def test_round_trip_and_no_overwriting(tmp_path):
    data = Dataset(**ARRAYS, mask=np.eye(3, 5), u_shape=(2, 2))
    save_data(data, tmp_path / "a.npz")
    with pytest.raises(FileExistsError):
        save_data(Dataset(**ARRAYS), tmp_path / "a.npz")
    loaded = load_data(tmp_path / "a.npz")
    torch.testing.assert_close(loaded.arrays(), data.arrays(), rtol=0, atol=0)
    assert loaded.u_shape == (2, 2)


@PROPERTY
@given(
    st.one_of(
        arrays_of.boolean_dtypes(),
        arrays_of.integer_dtypes(),
        arrays_of.unsigned_integer_dtypes(),
        arrays_of.floating_dtypes(),
    ).flatmap(
        lambda dtype: arrays_of.arrays(
            dtype, (3, 4), elements={"allow_nan": False, "allow_infinity": False}
        )
    ),
    st.sampled_from("CF"),
    st.sampled_from([np.savez, np.savez_compressed]),
)
def test_any_real_dtype_and_order_keeps_its_values(path, u, order, write):
    write(path, **ARRAYS | {"u": np.asarray(u, order=order)})
    assert np.array_equal(load_data(path).u.double(), u.astype(float))


@PROPERTY
@given(st.data(), st.sampled_from([np.savez, np.savez_compressed]))
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_refused_or_read_right(path, draws, write):
    write(path, **ARRAYS)
    content = bytearray(path.read_bytes())
    position = draws.draw(st.integers(0, len(content) - 1))
    if draws.draw(st.booleans()):
        del content[position:]
    else:
        content[position] ^= draws.draw(st.integers(1, 255))
    path.write_bytes(content)
    try:
        data = load_data(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        assert all(np.array_equal(v, ARRAYS[name]) for name, v in data.arrays().items())


@PROPERTY
@given(
    st.dictionaries(
        st.sampled_from(["alpha", "u", "x", "y", "mask", "u_shape"]),
        arrays_of.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=2),
        min_size=2,
    )
)
def test_any_shapes_are_refused_or_consistent(path, shapes):
    np.savez(path, **{name: np.ones(shape) for name, shape in shapes.items()})
    try:
        data = load_data(path)
    except ValueError as error:
        assert str(path) in str(error)
    else:
        taken = data.take(torch.arange(len(data)))
        assert taken.y is None or taken.y.shape[:2] == (len(data), data.points)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def test_pickles_are_never_loaded(path):
    np.savez(path, **ARRAYS | {"u": np.array([Trap()])})
    with pytest.raises(ValueError, match="u holds pickled objects"):
        load_data(path)


def test_a_header_that_declares_an_enormous_array(path):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": (10**9, 10**6)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("y.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"y is damaged.*8,000,000,000,000,000 bytes"):
        load_data(path)


def test_the_size_limit_covers_all_arrays_together(path, monkeypatch):
    np.savez(path, **ARRAYS)
    monkeypatch.setattr(arrays, "MAX_BYTES", 250)
    with pytest.raises(ValueError, match="needs 328 bytes and passes the limit"):
        load_data(path)


def test_missing_and_misnamed_arrays(path):
    def save_renamed(old, new):
        np.savez(path, **{new if name == old else name: v for name, v in ARRAYS.items()})

    save_renamed("x", "grid")
    with pytest.raises(ValueError, match=r"array x is missing; the file holds .*'grid'"):
        load_data(path)
    save_renamed("alpha", "Alphas")
    with pytest.raises(ValueError, match="alpha is missing, but there is 'Alphas'"):
        load_data(path)
    save_renamed("alpha", "nu")
    with pytest.warns(UserWarning, match="no array alpha; ignoring 'nu'"):
        assert load_data(path).alpha is None


def test_a_folder_is_no_data_file(tmp_path):
    with pytest.raises(ValueError, match="is a folder; name the files in it"):
        load_data(tmp_path)
