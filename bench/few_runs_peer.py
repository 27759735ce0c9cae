"""The Gaussian process that a careful user of scikit-learn would write.

Parameters that span decades are put on a logarithmic scale, and an input function is reduced to
its principal components. Each channel is reduced by POD. The kernel has a length for each
parameter and a noise term, and is the likelier of RBF and Matern 5/2, from several starts. Each
leading mode then gets its own kernel. A positive channel is also tried by its logarithm, and a
field as a size times a shape. The leave-one-out error decides.
"""

import hashlib
import warnings
from pathlib import Path

import numpy as np
from scipy.linalg import cho_solve
from scipy.optimize import minimize
from scipy.stats import skew

RESTARTS, OWN_MODES, MODES, COMPONENTS = 2, 5, 40, 24
TUNING_RUNS = 300  # the likelihood is maximised on this many runs at most
DECADES = 30  # the ratio from which a positive parameter is logged, if that makes it more even
Z_90 = 1.645


def cached_prediction(train, test, folder: Path) -> np.ndarray:
    """The prediction for `test` and the edges of its 90% band, as (3, S, J, C)."""
    known, new = (data.block(0, len(data)) for data in (train, test))
    if not (train.shared_points and train.mask is None and np.array_equal(known.x, new.x)):
        raise ValueError("POD needs the same points in every run of both files")
    inputs, y = _features(known, new), np.atleast_3d(known.y.double().numpy())
    digest = hashlib.sha256(Path(__file__).read_bytes())
    for array in (*inputs, y):
        digest.update(array.astype(np.float32).tobytes())
    path = folder / f"{digest.hexdigest()[:24]}.npy"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        np.save(path, np.stack([_channel(*inputs, each) for each in np.moveaxis(y, 2, 0)], -1))
    return np.load(path)


def _features(known, new) -> list[np.ndarray]:
    count, columns = len(known.y), []
    if known.alpha is not None:
        alpha = np.vstack([known.alpha, new.alpha]).astype(float)
        wide = (alpha.min(0) > 0) & (alpha[:count].max(0) > DECADES * alpha[:count].min(0))
        wide[wide] = abs(skew(np.log(alpha[:count, wide]))) < abs(skew(alpha[:count, wide]))
        alpha[:, wide] = np.log(alpha[:, wide])
        alpha = alpha[:, np.ptp(alpha[:count], axis=0) > 0]
        columns.append((alpha - alpha[:count].mean(0)) / alpha[:count].std(0))
    if known.u is not None:
        u = np.vstack([known.u, new.u]).astype(float)
        u -= u[:count].mean(0)
        _, sizes, axes = np.linalg.svd(u[:count], full_matrices=False)
        kept = min(COMPONENTS, (sizes > 1e-4 * sizes[0]).sum())
        columns.append(u @ axes[:kept].T * count**0.5 / sizes[0])
    return np.split(np.hstack(columns), [count])


def _channel(known: np.ndarray, new: np.ndarray, y: np.ndarray) -> np.ndarray:
    fits = [_field(known, new, y)]
    if y.min() > 0:
        fits.append([np.exp(each) for each in _field(known, new, np.log(y))])
    sizes = np.linalg.norm(y, axis=1) + 1e-300
    if y.shape[1] > 1:
        size, shape = (
            _field(known, new, np.log(sizes)[:, None]),
            _field(known, new, y / sizes[:, None]),
        )
        centre = np.exp(size[0][0]) * shape[0][0]
        spreads = (size[0][2] - size[0][0]) * shape[0][0], shape[0][2] - shape[0][0]
        width = np.exp(size[0][0]) * np.hypot(*spreads)
        fits.append(
            [np.stack([centre, centre - width, centre + width]), np.exp(size[1]) * shape[1]]
        )
    return min(fits, key=lambda fit: np.mean(np.linalg.norm(fit[1] - y, axis=1) / sizes))[0]


def _field(known: np.ndarray, new: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The prediction and its band (3, S, J), and the leave-one-out prediction (n, J)."""
    from sklearn.gaussian_process.kernels import RBF, ConstantKernel, Matern, WhiteKernel

    mean = y.mean(0)
    scores, sizes, modes = np.linalg.svd(y - mean, full_matrices=False)
    kept = max(1, min(MODES, (sizes > 1e-7 * sizes[0]).sum()))
    scores, modes = (
        scores[:, :kept] * len(y) ** 0.5,
        (modes * sizes[:, None])[:kept] / len(y) ** 0.5,
    )
    lengths = np.full(known.shape[1], 3.0), (0.05, 1e4)
    kernels = [
        ConstantKernel(3.0, (1e-2, 1e6)) * shape + WhiteKernel(1e-3, (1e-10, 1.0))
        for shape in (RBF(*lengths), Matern(*lengths, nu=2.5))
    ]
    groups = [each for each in np.split(scores, range(1, OWN_MODES + 1), 1) if each.size]
    parts, first = [], []
    for group in groups:
        # The first mode starts from several places, and the others also from where it ended.
        starts = first or [each for kernel in kernels for each in _scattered(kernel)]
        tuned = [_process(known[:TUNING_RUNS], group[:TUNING_RUNS], k) for k in kernels + starts]
        best = max(tuned, key=lambda each: each.log_marginal_likelihood_value_).kernel_
        first = first or [best]
        process = _process(known, group, best, optimizer=None)
        centre, spread = (v.reshape(len(new), -1) for v in process.predict(new, return_std=True))
        inverse = cho_solve((process.L_, True), np.eye(len(y)))
        parts.append((centre, spread, group - inverse @ group / inverse.diagonal()[:, None]))
    centre, spread, left_out = map(np.hstack, zip(*parts, strict=True))
    centre, width = mean + centre @ modes, Z_90 * np.sqrt(spread**2 @ modes**2)
    return np.stack([centre, centre - width, centre + width]), mean + left_out @ modes


def _scattered(kernel) -> list:
    steps = np.random.default_rng(0).normal(size=(RESTARTS, len(kernel.theta)))
    return [kernel.clone_with_theta((kernel.theta + s).clip(*kernel.bounds.T)) for s in steps]


def _maximise(objective, start: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, float]:
    """L-BFGS-B's first step is the whole gradient, which unscaled often lands on pure noise."""
    size = max(1.0, np.linalg.norm(objective(start)[1]))
    found = minimize(
        lambda theta: [part / size for part in objective(theta)],
        start,
        jac=True,
        bounds=bounds,
        options={"ftol": 1e-6 / size, "gtol": 1e-3 / size, "maxfun": 200},
    )
    return found.x, found.fun * size


def _process(inputs: np.ndarray, values: np.ndarray, kernel, optimizer=_maximise):
    from sklearn.gaussian_process import GaussianProcessRegressor

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # an idle parameter's length ends at its bound
        return GaussianProcessRegressor(kernel, optimizer=optimizer).fit(inputs, values)
