"""The Well's and PDEBench's files get the right command, or none."""

import numpy as np
import pytest

from layout_cases import assert_holds, doubt, grid, inspected, proposed, save_h5

pytestmark = pytest.mark.usefixtures("mno_shell")
RNG = np.random.default_rng(0)
T, X, Y = np.linspace(0, 1, 3), np.linspace(0, 2, 4), np.linspace(-1, 1, 4)


def first_states(y):
    """Of (sample, t, x, y, channel), with the channels first."""
    return np.moveaxis(y[:, 0], -1, 1).reshape(len(y), -1)


def field(name, values, sample=True, time=True, dims=(True, True)):
    flags = {"sample_varying": sample, "time_varying": time, "dim_varying": dims}
    return {name: values} | {f"{name}@{key}": flag for key, flag in flags.items()}


def well(path, count, fields, **parameters):
    arrays = {"@dataset_name": "flow", "@n_spatial_dims": 2, "@n_trajectories": count}
    arrays |= {"@simulation_parameters": list(parameters), "dimensions@spatial_dims": ["x", "y"]}
    arrays |= {"dimensions/time": T, "dimensions/x": X, "dimensions/y": Y}
    for axis in "xy":
        wall = f"boundary_conditions/{axis}_wall"
        arrays |= {f"{wall}/mask": [True, False, False, True], f"{wall}@bc_type": "WALL"}
    for name, value in parameters.items():
        arrays |= {f"@{name}": value} | field(f"scalars/{name}", value, False, False)
    save_h5(path, arrays | fields)


def test_the_well_gives_all_fields_and_the_declared_parameters():
    y, tasks = (
        RNG.normal(size=(7, 3, 4, 4, 3)),
        {(0.7, 2): [0], (2, 0.5): [1, 2, 3], (2, 7): [4, 5, 6]},
    )
    for (ma, ms), runs in tasks.items():
        fields = field("t0_fields/density", y[runs, ..., 0])
        fields |= field("t1_fields/velocity", y[runs, ..., 1:])
        well(f"flow_Ma_{ma}_Ms_{ms}.hdf5", len(runs), fields, Ma=ma, Ms=ms)
    data, alpha = proposed(), np.repeat(list(tasks), [1, 3, 3], axis=0)
    assert_holds(data, alpha=alpha, u=first_states(y), x=grid(T, X, Y), y=y)
    assert data.schema.columns("y") == ["density", "velocity[0]", "velocity[1]"]
    assert data.schema.columns("alpha") == ["Ma", "Ms"]
    assert data.schema.columns("x") == ["time", "x", "y"] and data.u_shape == (4, 4)
    for each in data.schema.u:
        assert {k: v.ravel().tolist() for k, v in each.sensors.items()} == {"x": [*X], "y": [*Y]}


def test_a_model_reads_new_files_of_the_well(mno_shell, any_model_will_do):
    for k in range(1, 5):
        well(f"a_Re_{k}.hdf5", 3, field("t1_fields/v", RNG.random((3, 3, 4, 4, 2))), Re=k)
    data = proposed()
    mno_shell.train("data-mno.npz", steps=2)
    for name, out in (("data-mno.npz", "all.npz"), ("a_Re_4.hdf5", "last.npz")):
        mno_shell(f"predict run {name} --out {out}")
    assert np.load("all.npz")["y"].shape == data.y.shape
    np.testing.assert_allclose(np.load("last.npz")["y"], np.load("all.npz")["y"][-3:], atol=1e-5)


@pytest.mark.parametrize("tensor", [(2, 2), (4,)])
@pytest.mark.parametrize("stored", [(2, 4, 4), (2, 4, 4, 1)])
def test_the_well_with_a_material_a_tensor_and_a_scalar_for_each_run(tensor, stored):
    y, speed, depth = RNG.normal(size=(2, 3, 4, 4, 4)), RNG.random((2, 16)), RNG.random((2, 4))
    fields = field("t0_fields/depth", depth[:, None], time=False, dims=(False, True))
    fields |= field("t0_fields/speed", speed.reshape(stored), time=False)
    fields |= field("t2_fields/stress", y.reshape(2, 3, 4, 4, *tensor))
    fields |= field("scalars/mass", [3.0, 4.0], time=False)
    well("a_chunk_3.hdf5", 2, fields | {"dimensions/time": np.stack([T, T])})
    u = np.hstack([depth, speed, first_states(y)])
    assert_holds(proposed(), alpha=[3, 4], u=u, x=grid(T, X, Y), y=y)


@pytest.mark.parametrize(("word", "alpha"), [("chunk", {}), ("depth", {"alpha": [5, 5, 20, 20]})])
def test_the_well_with_numbered_fields_and_files(word, alpha):
    y = RNG.normal(size=(4, 3, 4, 4, 5))
    for k, number in enumerate([5, 20]):
        fields = [field(f"t0_fields/c_{c}", y[2 * k : 2 * k + 2, ..., c]) for c in range(5)]
        well(f"a_{word}_{number}.hdf5", 2, {k: v for each in fields for k, v in each.items()})
    assert_holds(proposed(), **alpha, u=first_states(y), x=grid(T, X, Y), y=y)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"boundary_conditions/x_wall@bc_type": "OPEN"}, "boundaries"),
        ({"boundary_conditions/x_wall@sample_varying": True}, "so it is an input"),
        (field("t0_fields/more", np.ones((2, 3, 4, 4))), "differ in their fields"),
        (field("t0_fields/sun", np.ones((3, 4, 4)), sample=False), "forcing"),
        (field("t0_fields/p", np.ones((2, 4, 4, 3))), "does not fit"),
        (field("scalars/energy", np.ones((2, 3))), "an input or an output"),
        ({"notes": np.ones(9)}, ""),
    ],
)
def test_the_well_with_a_doubt(change, reason):
    for k, more in enumerate([{}, change]):
        well(f"a_Re_{k}.hdf5", 2, field("t0_fields/p", np.ones((2, 3, 4, 4))) | more, Re=k)
    assert reason in doubt()


COORDINATES = {"x-coordinate": X, "y-coordinate": Y}


@pytest.mark.parametrize("has_attribute", [True, False])
def test_darcy(has_attribute):
    nu, y = RNG.random((2, 8, 4, 4))
    for k, beta in enumerate([0.01, 10.0]):
        arrays = {"nu": nu[4 * k : 4 * k + 4], "tensor": y[4 * k : 4 * k + 4, None], **COORDINATES}
        save_h5(
            f"2D_DarcyFlow_beta{beta}_Train.hdf5",
            arrays | ({"@beta": beta} if has_attribute else {}),
        )
    data = proposed()
    assert_holds(data, alpha=np.repeat([0.01, 10], 4), u=nu, x=grid(X, Y), y=y)
    assert list(data.schema.u[0].sensors) == data.schema.columns("x")


def compressible(path, y, **more):
    fields = dict(zip(["density", "pressure", "Vx", "Vy"], np.moveaxis(y, -1, 0), strict=True))
    save_h5(path, fields | COORDINATES | {"t-coordinate": np.append(T, 9)} | more)


@pytest.mark.parametrize("has_attributes", [True, False])
def test_compressible_flow(has_attributes):
    y = RNG.random((4, 3, 4, 4, 4))
    for k, (m, eta, size) in enumerate([("0.1", "1.e-8", 512), ("1.0", "0.1", 128)]):
        stated = {"@M": float(m), "@eta": float(eta), "@zeta": float(eta)} if has_attributes else {}
        name = f"2D_CFD_Rand_M{m}_Eta{eta}_Zeta{eta}_periodic_{size}_Train.hdf5"
        compressible(name, y[2 * k : 2 * k + 2], **stated)
    alpha = np.repeat([[0.1, 1e-8, 1e-8], [1, 0.1, 0.1]], 2, axis=0)
    assert_holds(proposed(), alpha=alpha, u=first_states(y), x=grid(T, X, Y), y=y)


def test_compressible_test_cases_have_one_run_each():
    y = RNG.random((2, 3, 4, 4, 4))
    compressible("KH_M01_dk1_Re1e3.hdf5", y[0])
    compressible("KH_M1_dk2_Re1e3.hdf5", y[1])
    compressible("KH_M02_dk2_Re1e3.hdf5", y[1])
    assert "leading zero" in doubt()
    compressible("KH_M01_dk1_Re1e3.hdf5", y[0], **{"@M": 0.1})
    compressible("KH_M1_dk2_Re1e3.hdf5", y[1], **{"@M": 1.0})
    data = proposed("*1_dk*")
    assert_holds(data, alpha=[0.1, 1, 1, 2], u=first_states(y), x=grid(T, X, Y), y=y)


def test_compressible_flow_with_other_boundaries():
    for edges in ("periodic", "trans"):
        compressible(f"2D_CFD_Rand_Eta0.1_{edges}_Train.hdf5", np.ones((2, 3, 4, 4, 4)))
    assert "transmissive" in doubt()


def test_incompressible_flow():
    y, force = RNG.random((4, 3, 4, 4, 3)), RNG.random((4, 1, 4, 4, 2))

    def write(seed, runs, viscosity):
        arrays = {"velocity": y[runs, ..., :2], "particles": y[runs, ..., 2:]}
        arrays |= {"force": force[runs, 0], "t": np.stack([T, T]), "@latestIndex": 2}
        save_h5(f"ns_incom_inhom_2d_512-{seed}.h5", arrays | {"@config": f"NU: {viscosity}\n"})

    write(0, slice(2), 0.01)
    write(17, slice(2, 4), 0.1)
    assert "viscosity" in doubt()
    write(17, slice(2, 4), 0.01)
    assert len(inspected().notes) == 2
    data, centres = proposed(), (np.arange(4) + 0.5) / 4
    u = np.hstack([first_states(y), first_states(force)])
    assert_holds(data, u=u, x=grid(T, centres, centres), y=y)
    assert all(list(each.sensors) == ["x", "y"] for each in data.schema.u)


@pytest.mark.parametrize("channels", [1, 2])
def test_shallow_water_and_diffusion_reaction(channels):
    y = RNG.random((6, 3, 4, 4, channels))
    for k, g in enumerate([1.0, 2.5]):
        runs = [{"data": y[3 * k + s], "grid/t": T, "grid/x": X, "grid/y": Y} for s in range(3)]
        arrays = {f"{s:04}/{name}": v for s, run in enumerate(runs) for name, v in run.items()}
        save_h5(f"2D_rdb_g{g}_NA.h5", arrays | {"0000@config": "sim: {}"})
    data = proposed()
    assert_holds(data, alpha=np.repeat([1, 2.5], 3), u=first_states(y), x=grid(T, X, Y), y=y)
    assert list(data.schema.u[0].sensors) == ["x", "y"]


def test_a_number_among_names_whose_words_differ_too():
    for name in ("steel_T300", "brass_T400"):
        save_h5(f"{name}.h5", {"tensor": np.ones((2, 3, 4)), "x-coordinate": X, "t-coordinate": T})
    doubt()
