"""Kernels of the distance r between two rows, with a length scale ℓ."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import ClassVar, Self

import numpy as np

from uncertainty_suite.core.registry import Registry

_MEDIAN_ROWS = 2000
_TILE_ROWS, _TILE_COLUMNS = 256, 2048


@dataclass(frozen=True)
class Kernel:
    """The base of the kernels, which say how alike two rows are from their distance r.

    Args:
        lengthscale: ℓ, in the units of the features. None takes the median distance between rows.
    """

    name: ClassVar[str]
    lengthscale: float | None = None

    def __post_init__(self) -> None:
        for name, value in ((field.name, getattr(self, field.name)) for field in fields(self)):
            if value is not None and not (isinstance(value, Real) and 0 < float(value) < np.inf):
                raise ValueError(f"A kernel's {name} must be a positive number, got {value!r}.")

    def profile(self, squares: np.ndarray) -> np.ndarray:
        """The kernel's formula.

        Args:
            squares: Squared distances in units of the length scale, r² / ℓ².

        Returns:
            The kernel's values, in the same shape.
        """
        raise NotImplementedError

    def __call__(self, squares: np.ndarray) -> np.ndarray:
        """The kernel of squared distances, for a kernel that has its length scale."""
        assert self.lengthscale is not None
        return self.profile(squares * float(self.lengthscale) ** -2)


@dataclass(frozen=True)
class GaussianKernel(Kernel):
    """The kernel exp(−r² / 2ℓ²) of the distance r between two rows. It is the default for MMD.

    Args:
        lengthscale: ℓ, in the units of the features. None takes the median distance between rows.
    """

    name = "gaussian"

    def profile(self, squares: np.ndarray) -> np.ndarray:
        return np.exp(-0.5 * squares)


@dataclass(frozen=True)
class ExpKernel(Kernel):
    """The kernel exp(−r / ℓ) of the distance r between two rows, also called Laplacian.

    Args:
        lengthscale: ℓ, in the units of the features. None takes the median distance between rows.
    """

    name = "exponential"

    def profile(self, squares: np.ndarray) -> np.ndarray:
        return np.exp(-np.sqrt(squares))


@dataclass(frozen=True)
class RationalQuadraticKernel(Kernel):
    """The kernel (1 + r² / 2αℓ²)^−α, a mixture of Gaussian kernels of many widths.

    Args:
        lengthscale: ℓ, in the units of the features. None takes the median distance between rows.
        alpha: α. A small one gives distant rows more weight, and a large one gives the Gaussian.
    """

    name = "rational_quadratic"
    alpha: float = 1.0

    def profile(self, squares: np.ndarray) -> np.ndarray:
        return (1 + squares / (2 * float(self.alpha))) ** -float(self.alpha)


KERNELS = Registry[type[Kernel]](
    "kernel", {kind.name: kind for kind in (GaussianKernel, ExpKernel, RationalQuadraticKernel)}
)


def get_kernel(kernel: str | Kernel) -> Kernel:
    """The kernel with this name, or the kernel itself."""
    return kernel if isinstance(kernel, Kernel) else KERNELS.find(kernel)()


def with_lengthscale(kernel: Kernel, points: "Points", rng: np.random.Generator) -> Kernel:
    """Give a kernel that has no length scale the median distance of at most 2,000 random points.

    The median is that of the whole distance matrix, as in TorchDrift. Where most rows are equal,
    it is that of the distances above 0.
    """
    if kernel.lengthscale is not None:
        return kernel
    count = min(len(points), _MEDIAN_ROWS)
    some = points if count == len(points) else points.take(rng.permutation(len(points))[:count])
    squares = np.concatenate([*some.distinct_squares()])
    # The whole matrix holds each of these distances twice, and a diagonal of zeros.
    rank = max(0, ((count**2 - 1) // 2 - count) // 2)
    squares.partition(rank)
    if squares[rank] == 0:
        squares = np.sort(squares[squares > 0]) if squares.any() else np.ones(1)
        rank = (len(squares) - 1) // 2
    return replace(kernel, lengthscale=float(np.sqrt(squares[rank])))


@dataclass(frozen=True)
class Points:
    """Rows laid out so that one matrix product gives squared distances: `left @ right.T`.

    They are centred and in double precision, since that product subtracts large numbers.
    """

    left: np.ndarray
    right: np.ndarray
    centre: np.ndarray

    @classmethod
    def of(cls, rows: np.ndarray, centre: np.ndarray | None = None) -> Self:
        """Lay out rows around `centre`. Two sets of points need the same centre to be compared."""
        if centre is None:
            centre = np.median(rows[:: max(1, len(rows) // 50)], axis=0).astype(float)
        left = np.ones((len(rows), rows.shape[1] + 2))
        centred = np.subtract(rows, centre, out=left[:, 2:])
        left[:, 0] = np.vecdot(centred, centred)
        right = -2 * left
        right[:, 0], right[:, 1] = 1, left[:, 0]
        return cls(left, right, centre)

    def __len__(self) -> int:
        return len(self.left)

    def take(self, rows: slice | np.ndarray) -> Self:
        """Some of the points, or stacked sets of them."""
        return replace(self, left=self.left[rows], right=self.right[rows])

    def squares(self, other: Self, dtype: type = np.float64) -> np.ndarray:
        """The squared distance from each of these points to each of the others."""
        squares = self.left @ other.right.swapaxes(-1, -2)
        squares *= squares > 1e-13 * self.left[..., :1]  # equal rows get exactly 0
        return squares.astype(dtype, copy=False)

    def tiles(self) -> Iterator[tuple[slice, slice]]:
        """Rows and columns of blocks that cover the diagonal and all above it, each once."""
        for top in range(0, len(self), _TILE_ROWS):
            rows = slice(top, top + _TILE_ROWS)
            yield rows, rows
            for start in range(top + _TILE_ROWS, len(self), _TILE_COLUMNS):
                yield rows, slice(start, start + _TILE_COLUMNS)

    def distinct_squares(self) -> Iterator[np.ndarray]:
        """The squared distance of each pair, once."""
        for rows, columns in self.tiles():
            block = self.take(rows).squares(self.take(columns))
            yield block[~np.tri(len(block), dtype=bool)] if rows == columns else block.ravel()
