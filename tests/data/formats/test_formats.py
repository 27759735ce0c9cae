"""Every format gives the arrays that its author saved, or a message."""

import pickle
import zipfile

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mno_ext.data import load_data, save_arrays
from mno_ext.data.formats import npz
from mno_ext.data.formats.arrays import ReadOptions
from mno_ext.data.formats.source import Source

# Square on purpose, so that only the values show a transposition.
SHAPES = {"alpha": (3, 3), "u": (3, 3, 3), "x": (3, 3), "y": (3, 3, 3)}
ARRAYS = {name: np.arange(np.prod(shape)).reshape(shape) + 0.0 for name, shape in SHAPES.items()}


def write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def write_mat73(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            file[name] = np.atleast_2d(values).T
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def write_netcdf(path, arrays, kind="NETCDF4"):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        for name, values in arrays.items():
            dims = [file.createDimension(f"{name}{k}", n) for k, n in enumerate(values.shape)]
            file.createVariable(name, values.dtype.str[1:], dims)[:] = values


def write_torch(path, arrays):
    torch.save({k: torch.from_numpy(v.astype(v.dtype.str[1:])) for k, v in arrays.items()}, path)


WRITERS = {
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "a.h5": write_hdf5,
    "v5.mat": scipy.io.savemat,
    "v7.mat": lambda path, arrays: scipy.io.savemat(path, arrays, do_compression=True),
    "v73.mat": write_mat73,
    "v4.nc": write_netcdf,
    "v3.nc": lambda path, arrays: write_netcdf(path, arrays, "NETCDF3_CLASSIC"),
    "a.pt": write_torch,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


@pytest.mark.parametrize("name", WRITERS)
@settings(derandomize=True, deadline=None, database=None, max_examples=6)
@given(
    st.sampled_from(["i1", "i2", "i4", "f4", "f8"]), st.sampled_from("<>"), st.sampled_from("CF")
)
def test_any_dtype_and_order(folder, name, dtype, byte_order, order):
    arrays = {key: values.astype(byte_order + dtype, order) for key, values in ARRAYS.items()}
    WRITERS[name](folder / name, arrays)
    for key, values in load_data(folder / name).arrays().items():
        assert np.array_equal(values, ARRAYS[key])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.filterwarnings("ignore")
def test_a_cut_off_file_is_refused(folder, name):
    WRITERS[name](folder / name, ARRAYS)
    content = (folder / name).read_bytes()
    for length in (0, 20, len(content) // 2, len(content) - 30):
        (path := folder / f"{length}{name}").write_bytes(content[:length])
        with pytest.raises(ValueError, match=path.name):
            load_data(path)


@pytest.mark.parametrize("name", ["v5.mat", "v73.mat"])
def test_matlab_vectors_and_dropped_axes(folder, name):
    alpha, y = np.arange(4.0), np.ones((4, 6))
    WRITERS[name](folder / name, {"alpha": alpha, "x": np.arange(6.0), "y": y})
    data = load_data(folder / name)
    assert (data.alpha.shape, data.x.shape) == ((4, 1), (6, 1))
    WRITERS[name](folder / name, {"u": y, "u_shape": [2, 3], "x": y, "y": y})
    data = load_data(folder / name)
    assert (data.x.shape, data.u_shape) == ((4, 6, 1), (2, 3))
    WRITERS[name](folder / name, {"u": y, "x": y[:, :4], "y": y[:, :4]})
    with pytest.raises(ValueError, match=r"x could be read as \(4, 4\) or as \(4, 4, 1\)"):
        load_data(folder / name)


@pytest.mark.parametrize("name", ["array", "complex", "logical", "partial", "struct"])
def test_files_saved_by_matlab_agree_across_versions(public_data, name):
    old, new = (Source(public_data / f"matjl_formats/{v}/{name}.mat") for v in ("v7", "v7.3"))
    assert set(old.arrays) == set(new.arrays)
    for key, array in old.arrays.items():
        assert bool(array.problem) == bool(new.arrays[key].problem)
        assert array.problem or np.array_equal(array.read(), new.arrays[key].read())
    new.close()


def test_netcdf_packing_and_fill_values(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        packed = file.createVariable("p", "i2", [file.createDimension("n", 3)], fill_value=-1)
        packed.scale_factor, packed.add_offset = 0.001, 1e6
        packed[:] = np.ma.array([1e6 + 0.002, 1e6, 1e6 + 1], mask=[0, 1, 0])
    source = Source(tmp_path / "a.nc")
    np.testing.assert_allclose(source.arrays["p"].read() - 1e6, [0.002, np.nan, 1], atol=1e-9)
    source.close()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


@pytest.mark.parametrize("name", ["a.pt", "a.pkl", "a.npz"])
def test_pickles_need_the_flag(tmp_path, name):
    def write(value):
        with (tmp_path / name).open("wb") as file:
            if name == "a.npz":
                return np.savez(file, u=np.array([value, None], object))
            (torch.save if name == "a.pt" else pickle.dump)({"u": [value, None]}, file)

    write(Trap())
    with pytest.raises(ValueError, match="--allow-pickle"):
        load_data(tmp_path / name)
    write(np.arange(3))
    source = Source(tmp_path / name, ReadOptions(allow_pickle=True))
    assert source.arrays["u/0"].read().tolist() == [0, 1, 2]
    source.close()


@pytest.mark.parametrize("name", ["a.h5", "a.nc", "a.pt"])
def test_a_small_file_that_declares_an_enormous_array(tmp_path, name):
    path, shape = tmp_path / name, (10**5, 10**4)  # 4 GB: under the limit on memory
    if name == "a.pt":
        torch.save({"y": torch.zeros(1).expand(shape)}, path)
    elif name == "a.h5":
        with h5py.File(path, "w") as file:
            file.create_dataset("y", shape, "f4", chunks=True, fillvalue=np.nan)
    else:
        with netCDF4.Dataset(path, "w") as file:
            file.createVariable("y", "f4", [file.createDimension(f"n{n}", n) for n in shape])
    with pytest.raises(ValueError, match=r"y declares .* 4,000,000,000 bytes.* 1100 times"):
        load_data(path)


def test_hdf5_values_that_are_not_in_the_file(tmp_path):
    write_hdf5(tmp_path / "other.h5", ARRAYS)
    write_hdf5(tmp_path / "a.h5", ARRAYS | {"y": h5py.ExternalLink("other.h5", "y")})
    with pytest.raises(ValueError, match="y is a link to another file"):
        load_data(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "a") as file:
        del file["y"]
        file.create_dataset("y", (3, 3, 3), "f4", chunks=(1, 3, 3))[:2] = 1
    with pytest.raises(ValueError, match="y was never written in full"):
        load_data(tmp_path / "a.h5")


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_a_large_npz_member_is_read_in_pieces(tmp_path, monkeypatch, write):
    monkeypatch.setattr(npz, "KEPT_BYTES", 0)
    write(tmp_path / "a.npz", y=np.asfortranarray(ARRAYS["y"]))
    source, index = Source(tmp_path / "a.npz"), (slice(1, 3), slice(0, 3, 2))
    assert np.array_equal(source.arrays["y"].read(index), ARRAYS["y"][index])
    source.close()


def test_a_newer_version_is_refused(tmp_path):
    for name in ("a.h5", "a.npz"):
        save_arrays(ARRAYS, tmp_path / name)
    with (
        h5py.File(tmp_path / "a.h5", "a") as file,
        zipfile.ZipFile(tmp_path / "a.npz", "a") as zipped,
    ):
        assert (file.attrs["mno_data_version"], zipped.comment) == (3, b"mno_data_version=3")
        file.attrs["mno_data_version"], zipped.comment = 4, b"mno_data_version=4"
    for name in ("a.h5", "a.npz"):
        with pytest.raises(ValueError, match="data format 4, newer than 3"):
            load_data(tmp_path / name)
