"""What netCDF and HDF5 files say about their values: packing, gaps, units, names and filters."""

import subprocess
import sys
from contextlib import closing

import h5py
import netCDF4
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mno_ext.data.formats.source import Source

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conventions")

    def read(suffix, stored, attributes, length=None):
        """The array and its values. A netCDF variable of a greater `length` is partly unwritten."""
        path, attributes = folder / f"a{suffix}", dict(attributes)
        if suffix == ".h5":
            with h5py.File(path, "w") as file:
                file.create_dataset("v", data=stored).attrs.update(attributes)
        else:
            with netCDF4.Dataset(path, "w") as file:
                dims = [file.createDimension("n", length or len(stored))]
                fill = attributes.pop("_FillValue", None)
                variable = file.createVariable("v", stored.dtype.str[1:], dims, fill_value=fill)
                variable[: len(stored)] = stored
                variable.setncatts(attributes)
        with closing(Source(path)) as source:
            array = source.arrays["v"]
            values = array.read()
            assert values.dtype == array.dtype
            np.testing.assert_array_equal(array.read((slice(1, None, 2),)), values[1::2])
            return array, values

    return read


@pytest.mark.parametrize("suffix", [".nc", ".h5"])
@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    numbers=st.lists(st.integers(-100, 100), max_size=4),
    dtype=st.sampled_from(["i1", "i2", ">i2", "i4", "f4", "f8"]),
    scale=st.sampled_from([None, np.float32(0.5), 0.001, np.int16(300)]),
    offset=st.sampled_from([None, np.float32(273), 1e6]),
    fills=st.sets(st.sampled_from(["_FillValue", "missing_value"])),
    unsigned=st.booleans(),
)
def test_any_packing(read, suffix, numbers, dtype, scale, offset, fills, unsigned):
    stored = np.array([-1, -2, -3, 100, *numbers], dtype)
    marks = {key: stored.dtype.type(-1 if key == "_FillValue" else -2) for key in fills}
    attributes = {"scale_factor": scale, "add_offset": offset, **marks}
    expected = stored.astype(float)
    if unsigned and stored.dtype.kind == "i":
        attributes["_Unsigned"] = "true"
        expected %= 256**stored.itemsize
    expected = expected * float(scale or 1) + float(offset or 0)
    expected[np.isin(stored, list(marks.values()))] = np.nan
    _, values = read(suffix, stored, {k: v for k, v in attributes.items() if v is not None})
    np.testing.assert_allclose(values, expected, rtol=1e-12 if values.itemsize == 8 else 1e-6)


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "i8", "f4", "f8"])
@pytest.mark.parametrize(
    "attributes", [{}, {"scale_factor": 1.0}, {"missing_value": 9}, {"_Unsigned": "true"}]
)
def test_unwritten_netcdf_values_are_missing(read, dtype, attributes):
    _, values = read(".nc", np.array([1, 2], dtype), attributes, length=3)
    np.testing.assert_array_equal(values, [1, 2, np.nan])


@pytest.mark.parametrize(
    ("stored", "attributes", "expected"),
    [
        (np.uint8([0, 255]), {}, [0, 255]),
        (np.int16([0, 5, 11]), {"valid_range": np.int16([1, 10])}, [np.nan, 5, np.nan]),
        (np.int16([0, 5]), {"valid_min": np.int16(1), "scale_factor": 0.1}, [np.nan, 0.5]),
        (np.int16([5, 50]), {"valid_range": [0.0, 1.0], "scale_factor": 0.1}, [0.5, np.nan]),
        (np.float32([0.1, 1]), {"valid_max": 0.1}, [np.float32(0.1), np.nan]),
        (np.int8([-9, -1]), {"valid_range": np.int8([0, -6]), "_Unsigned": "true"}, [247, np.nan]),
        (np.float32([1, -999.9]), {"missing_value": -999.9}, [1, np.nan]),
        (np.float32([1, 2]), {"missing_value": "none", "scale_factor": "1"}, [1, 2]),
    ],
)
def test_limits_and_odd_attributes(read, stored, attributes, expected):
    np.testing.assert_array_equal(read(".nc", stored, attributes)[1], expected)


@pytest.mark.parametrize("suffix", [".nc", ".h5"])
@pytest.mark.parametrize(
    ("attributes", "unit"),
    [
        ({"units": "hours since 2020-01-01", "calendar": "Gregorian"}, "hours since 2020-01-01"),
        ({"units": "days since 2000-1-1", "calendar": "noleap"}, "days since 2000-1-1 (noleap)"),
        ({"unit": np.bytes_(b"m/s ")}, "m/s"),
        ({"units": ""}, None),
    ],
)
def test_units_leave_the_numbers_alone(read, suffix, attributes, unit):
    array, values = read(suffix, np.array([0.0, 6.0]), attributes)
    assert (array.unit, values.tolist()) == (unit, [0, 6])


def test_unwritten_netcdf_variables_without_a_fill_value(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        dims = [file.createDimension("n", 4)]
        file.createVariable("whole", "f4", dims, fill_value=False)[:] = 1
        file.createVariable("g/half", "f4", dims, fill_value=False, chunksizes=[2])[:2] = 1
        file.createVariable("bytes", "u1", dims)
    with closing(Source(tmp_path / "a.nc")) as source:
        assert source.arrays["whole"].read().tolist() == [1] * 4
        assert all("never written" in source.arrays[name].problem for name in ("g/half", "bytes"))


def test_netcdf_texts(tmp_path):
    gases = ["h2o", "co₂", "o3"]
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        for name, size in {"gas": 3, "letter": 6, "axis": 2}.items():
            file.createDimension(name, size)
        file.createVariable("gas", str, ["gas"])[:] = np.array(gases, object)
        letters = np.array([gas.encode() for gas in gases], "S6").view("S1").reshape(3, 6)
        file.createVariable("spelt", "S1", ["gas", "letter"])[:] = letters
        file.createVariable("title", "S1", ["letter"])[:] = letters[0]
        file.createVariable("axis", "S1", ["axis"])[:] = np.array([b"x", b"y"])
        file.createVariable("model", str)[...] = "one"
    with closing(Source(tmp_path / "a.nc")) as source:
        assert all(a.is_text and "holds text" in a.problem for a in source.arrays.values())
        assert {name: (a.dims, a.read().tolist()) for name, a in source.arrays.items()} == {
            "gas": (("gas",), gases),
            "spelt": (("gas",), gases),
            "title": ((), "h2o"),
            "axis": (("axis",), ["x", "y"]),
            "model": ((), "one"),
        }
        assert source.arrays["spelt"].read((slice(1, 2),)).tolist() == gases[1:2]


def test_hdf5_labels_name_the_axes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["all"] = np.ones((2, 3))
        file["some"] = np.ones((2, 3))
        file["all"].dims[0].label, file["all"].dims[1].label = "run", "x"
        file["some"].dims[0].label = "run"
    with closing(Source(tmp_path / "a.h5")) as source:
        assert (source.arrays["all"].dims, source.arrays["some"].dims) == (("run", "x"), None)


def test_a_missing_filter_is_named(tmp_path):
    options = {"chunks": (4,), "compression": 300, "allow_unknown_filter": True}  # kept for tests
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("packed", (4,), "f4", **options).id.write_direct_chunk((0,), b"abc")
        file.create_dataset("skipped", data=np.ones(4), **options)
    with closing(Source(tmp_path / "a.h5")) as source:
        assert "compressed with HDF5 filter 300, for which no" in source.arrays["packed"].problem
        assert source.arrays["skipped"].read().tolist() == [1] * 4


def test_xarray_is_loaded_only_for_a_file_that_needs_it(tmp_path):
    with netCDF4.Dataset(tmp_path / "a.nc", "w") as file:
        file.createVariable("v", "f4", [file.createDimension("n", 2)], fill_value=np.nan)[:] = 1
    program = (
        "import sys, mno_ext.cli; from mno_ext.data.formats.source import Source;"
        "Source(sys.argv[1]).arrays['v'].read(); assert 'xarray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "a.nc"], check=True)
