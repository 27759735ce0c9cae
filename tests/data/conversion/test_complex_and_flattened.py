"""Complex arrays become two channels, and a flattened axis becomes its grid."""

import h5py
import netCDF4
import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from layout_cases import assert_holds, doubt, grid, proposed, save_h5
from mno_ext import Dataset, Schema, load_data
from mno_ext.data.conversion import Request, convert, parse_axis
from mno_ext.data.conversion.catalog import Match
from mno_ext.data.conversion.specs import parse_spec
from mno_ext.data.conversion.unflattening import unflattened
from mno_ext.data.formats.arrays import in_memory

pytestmark = pytest.mark.usefixtures("mno_shell")
RNG = np.random.default_rng(0)
K, X = RNG.uniform(2, 8, (12, 1)), np.linspace(0, 1, 10)
P = np.exp(1j * K * X) - 1.5 - 1e-7j
PARTS = np.stack([P.real, P.imag], -1)


def records(values, names=("real", "imag")):
    return np.rec.fromarrays([values.real, values.imag], names=names)


def write_mat73(path, arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            values = np.atleast_2d(values).T
            file[name] = records(values) if np.iscomplexobj(values) else values
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def write_netcdf(path, arrays):
    with netCDF4.Dataset(path, "w", auto_complex=True) as file:
        for name, values in arrays.items():
            dims = [file.createDimension(f"{name}{k}", n) for k, n in enumerate(values.shape)]
            file.createVariable(name, values.dtype, dims)[:] = values


WRITERS = {
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "a.h5": save_h5,
    "octave.h5": lambda path, arrays: save_h5(path, arrays | {"y": records(arrays["y"])}),
    "v5.mat": scipy.io.savemat,
    "v73.mat": write_mat73,
    "a.nc": write_netcdf,
    "a.pt": lambda path, arrays: torch.save({k: torch.tensor(v) for k, v in arrays.items()}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_complex_field_in_every_format(name):
    WRITERS[name](name, {"alpha": K, "x": X[:, None], "y": P})
    convert([name], "out.npz", Request(alpha=["alpha[sample]"], x=["x[x]"], y=["y[sample,x]"]))
    for data in (load_data(name), load_data("out.npz")):
        assert_holds(data, alpha=K, x=X, y=PARTS)
        assert data.schema.columns("y") == ["y.real", "y.imag"]


@pytest.mark.parametrize(
    "form", ["{0.real:.17g}{0.imag:+.17g}i", " ({0.real:.17e}{0.imag:+.17e}j)"]
)
def test_complex_cells_in_a_table(form):
    rows = [["nu", *(f"y_{k} [Pa]" for k in range(10))]]
    rows += [[repr(k.item()), *map(form.format, p)] for k, p in zip(K, P, strict=True)]
    with open("a.csv", "w") as file:
        file.writelines(",".join(row) + "\n" for row in rows)
    data = proposed()
    assert_holds(data, alpha=K, x=np.arange(10) / 10, y=PARTS)
    assert data.schema.titles("y") == ["y.real [Pa]", "y.imag [Pa]"]


def test_complex_inputs_are_named_placed_and_read_again(mno_shell, any_model_will_do):
    scipy.io.savemat("a.mat", {"omega": K, "source": 2 * P, "x": X, "pressure": P})
    arrays = "--alpha omega --u 'source[sample,x]' --x 'x[x]' --y 'pressure[sample,x]'"
    mno_shell(f"convert a.mat {arrays} --rename pressure=p --unit pressure=Pa --out a.npz")
    data = load_data("a.npz")
    assert_holds(data, alpha=K, u=2 * PARTS.swapaxes(1, 2), x=X, y=PARTS)
    assert data.schema.titles("y") == ["p.real [Pa]", "p.imag [Pa]"]
    assert [(each.name, list(each.sensors)) for each in data.schema.u] == [
        ("source.real", ["x"]),
        ("source.imag", ["x"]),
    ]
    mno_shell.train("a.npz", steps=2)
    assert mno_shell.error("a.mat") == mno_shell.error("a.npz")
    assert "is complex" in mno_shell(f"convert a.mat {arrays} --mask pressure --out b.npz", 1)


@pytest.mark.parametrize("mark", "./")
def test_one_part_alone(mark):
    save_h5("a.h5", {"k": K, "p": records(P)})
    convert(["a.h5"], "a.npz", Request(alpha=["k[sample]"], y=[f"p{mark}imag[sample,x]"]))
    np.testing.assert_array_equal(load_data("a.npz").y, P.imag)


def test_complex_arrays_in_a_dataset():
    y = np.stack([P, 2 * P], -1).reshape(3, 4, 10, 2)
    u = torch.tensor(P).reshape(3, 4, 10).conj()
    data = Dataset(alpha=K[:3], u=u, x=X, y=y, schema=Schema(u="f", y=["p [Pa]", "v"]))
    assert data.schema.columns("y") == ["p.real [Pa]", "v.real", "p.imag [Pa]", "v.imag"]
    assert data.u_parts == (10, 10)
    y = np.concatenate([y.real, y.imag], -1)
    assert_holds(data, alpha=K[:3], u=np.hstack([P.real, -P.imag]), x=X, y=y)


def test_a_complex_field_stays_on_disk():
    save_h5("a.h5", {"alpha": K, "x": X, "y": P})
    data = load_data("a.h5", in_memory=False)
    assert data.on_disk
    np.testing.assert_array_equal(data.take(torch.tensor([7, 2])).y, PARTS[[7, 2]])


def test_a_flattened_grid_is_noticed_and_declared(mno_shell, any_model_will_do):
    xy, a = grid(np.linspace(0, 1, 20), np.linspace(0, 2, 15)), RNG.random((12, 2))
    y = np.sin(3 * xy[:, 0] + a[:, :1]) * np.sin(np.pi * xy[:, 1] + a[:, 1:])
    np.savez("flat.npz", params=a, sol=y)
    assert "'sol[sample,i:20*j:15]'" in doubt()
    np.savez("flat.npz", params=a, f=-y, sol=y)
    arrays = "--alpha 'params[sample,p]' --u 'f[sample,i:20*j:15]' --y 'sol[sample,i:20*j:15]'"
    mno_shell(f"convert flat.npz {arrays} --grid i=0:1 j=0:2 --out a.npz")
    data = load_data("a.npz")
    assert_holds(data, alpha=a, u=-y, x=xy, y=y)
    assert data.u_shape == (20, 15) and list(data.schema.u[0].sensors) == ["i", "j"]
    mno_shell.train("a.npz", steps=2)
    assert mno_shell.error("flat.npz") == mno_shell.error("a.npz")
    for axes, message in {"i:20*j:16": "needs 320 entries", "i*j": "a name and a size"}.items():
        line = f"convert flat.npz --alpha params --y 'sol[sample,{axes}]' --out b.npz"
        assert message in mno_shell(line, 1)


def test_a_flattened_grid_in_a_table_is_thinned():
    y = RNG.random((12, 4, 6))
    header = ",".join(["k", *(f"T{k}" for k in range(24))])
    np.savetxt("a.csv", np.c_[K, y.reshape(12, -1)], delimiter=",", header=header, comments="")
    request = Request(alpha=["k[sample]"], y=["T*[sample,i:4*j:6]"], slices=[parse_axis("j=::2")])
    convert(["a.csv"], "a.npz", request)
    x = grid(np.arange(4) / 4, np.arange(0, 6, 2) / 6)
    assert_holds(load_data("a.npz"), alpha=K, x=x, y=y[..., ::2])


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1, max_size=3), st.data()
)
def test_any_part_of_an_unflattened_array_is_that_of_numpy(groups, data):
    items = [
        "*".join(f"a{k}{j}:{size}" for j, size in enumerate(sizes)) if len(sizes) > 1 else f"a{k}"
        for k, sizes in enumerate(groups)
    ]
    spec = parse_spec("y", text := f"y[{','.join(items)}]")
    shape = [size for sizes in groups for size in sizes]
    values = np.arange(np.prod(shape)).reshape(shape)
    flat = in_memory(values.reshape([np.prod(sizes) for sizes in groups]))
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    index = tuple(slice(start, None, data.draw(st.integers(1, 3))) for start in starts)
    assert str(spec) == text
    found = unflattened(spec, Match(None, "y", flat)).array.read(index)
    np.testing.assert_array_equal(found, values[index])
