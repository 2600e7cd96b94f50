"""Small dense linear algebra. A pair of vectors runs over the length of the first."""

import math

from duckopt_udfs._numba.jit import kernel, reassociated
from duckopt_udfs.common.layout import Floats


@reassociated
def dot(one: Floats, other: Floats) -> float:
    """The inner product."""
    total = 0.0
    for index in range(len(one)):
        total += one[index] * other[index]
    return total


@reassociated
def add_scaled(target: Floats, factor: float, source: Floats) -> None:
    """Add a multiple of one vector to another."""
    for index in range(len(target)):
        target[index] += factor * source[index]


@reassociated
def scale(vector: Floats, factor: float) -> None:
    """Multiply a vector."""
    for index in range(len(vector)):
        vector[index] *= factor


@reassociated
def fill(target: Floats, value: float) -> None:
    """Set every element."""
    for index in range(len(target)):
        target[index] = value


@reassociated
def assign(target: Floats, source: Floats) -> None:
    """Copy a vector."""
    for index in range(len(target)):
        target[index] = source[index]


@kernel
def factorise(matrix: Floats, size: int) -> None:
    """Replace a lower triangle by its Cholesky factor. A dependent row gets a tiny pivot."""
    for row in range(size):
        least = 1e-12 * matrix[row, row] + 1e-200
        for column in range(row + 1):
            rest = matrix[row, column]
            for index in range(column):
                rest -= matrix[row, index] * matrix[column, index]
            if column < row:
                matrix[row, column] = rest / matrix[column, column]
            else:
                matrix[row, row] = math.sqrt(max(rest, least))


@kernel
def solve(factor: Floats, vector: Floats) -> None:
    """Replace a right-hand side by the solution, given the matrix's Cholesky factor."""
    for row in range(len(vector)):
        for index in range(row):
            vector[row] -= factor[row, index] * vector[index]
        vector[row] /= factor[row, row]
    for row in range(len(vector) - 1, -1, -1):
        vector[row] /= factor[row, row]
        for index in range(row):
            vector[index] -= factor[row, index] * vector[row]
