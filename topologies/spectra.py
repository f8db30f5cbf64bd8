"""How fast a graph mixes: lambda, and the kappa of the stability bound."""

import math

import numpy as np
from scipy.sparse import csr_array

# Rounding leaves about 1e-16 on the full graph, which kappa's formula would turn into 1e15.
ZERO_LAMBDA = 1e-9
_DENSE_NODES = 1000


def kappa(lambda_: float, alpha: float = 0.5) -> float:
    """The graph's factor in the decentralized stability bound; 0 where one step averages exactly.

    With g = ln(1/lambda), kappa = [(alpha/e)^alpha / g^alpha + 2^alpha / ((1 - alpha) e g) + 2^alpha / g] / lambda.
    """
    if not 0 < alpha < 1:
        raise ValueError(f"alpha = {alpha} must lie strictly between 0 and 1.")
    if not 0 <= lambda_ <= 1:
        raise ValueError(f"lambda = {lambda_} must lie between 0 and 1.")
    if lambda_ < ZERO_LAMBDA:
        return 0.0
    if lambda_ == 1:
        return math.inf
    g = -math.log(lambda_)
    return ((alpha / (math.e * g)) ** alpha + 2**alpha / ((1 - alpha) * math.e * g) + 2**alpha / g) / lambda_


def monotone_kappa(lambda_: float, alpha: float = 0.5) -> float:
    """Kappa for ranking graphs: it never falls as lambda grows.

    The formula diverges as lambda nears 0. A bound that holds for a larger lambda also holds for a smaller one,
    so a lambda below the formula's minimiser is raised to it.
    """
    from scipy.optimize import minimize_scalar

    if kappa(lambda_, alpha) == 0:
        return 0.0
    minimiser = minimize_scalar(kappa, bounds=(0.01, 0.99), args=(alpha,), method="bounded").x
    return kappa(max(lambda_, float(minimiser)), alpha)


def symmetric_lambda(matrix: csr_array) -> float:
    """The largest eigenvalue magnitude after the leading 1, of a symmetric mixing matrix."""
    size = matrix.shape[0]
    if size <= _DENSE_NODES:
        return float(abs(np.linalg.eigvalsh(matrix.toarray() - 1 / size)).max())

    from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

    start = np.random.default_rng(0).standard_normal(size)
    centred = LinearOperator(matrix.shape, lambda vector: matrix @ vector - vector.mean(), dtype=float)
    try:
        if np.linalg.norm(centred @ start) < ZERO_LAMBDA:
            return 0.0
        return float(abs(eigsh(centred, 1, v0=start, ncv=40, maxiter=60, tol=1e-8, return_eigenvectors=False)[0]))
    except ArpackNoConvergence:
        pass

    # Lanczos stalls where eigenvalues crowd near 1. Such graphs are long and thin, so they factorise cheaply.
    def nearest(shift: float, count: int) -> np.ndarray:
        return eigsh(matrix.tocsc(), count, sigma=shift, v0=start, tol=1e-8, return_eigenvectors=False)

    second = float(nearest(1 + 1e-10, 2).min())
    lowest_possible = 2 * matrix.diagonal().min() - 1  # Gershgorin
    return second if -lowest_possible <= second else max(second, -float(nearest(lowest_possible - 1e-10, 1)[0]))


def directed_lambda(matrix: csr_array) -> float:
    """The largest eigenvalue magnitude after the leading 1, of a matrix whose columns sum to 1."""
    size = matrix.shape[0]
    if size <= _DENSE_NODES:
        return float(abs(np.linalg.eigvals(matrix.toarray() - 1 / size)).max())

    from scipy.sparse.linalg import ArpackNoConvergence, eigs

    options = {"v0": np.random.default_rng(0).standard_normal(size), "tol": 1e-8, "return_eigenvectors": False}
    try:
        values = eigs(matrix, 3, ncv=60, maxiter=200, **options)
    except ArpackNoConvergence:  # as above, they crowd near 1
        values = eigs(matrix.tocsc(), 8, sigma=1 + 1e-6, **options)
    return float(np.sort(abs(values))[-2])
