"""Converts between an image with a data set in each voxel and a matrix with a column for each set."""

from typing import Any, NamedTuple

import numpy as np

from ._library import Array, InputError, numbers


class VoxelLayout(NamedTuple):
    is_solved: Array
    """True for each voxel that is a data set."""
    data_axis: int
    """0 or -1."""

    def scatter(self, values: Array) -> Array:
        """Return the image of `values`, whose last axis runs over the sets. Other voxels are NaN, or False."""
        image = np.full(
            values.shape[:-1] + self.is_solved.shape, False if values.dtype == bool else np.nan, values.dtype
        )
        image[..., self.is_solved] = values
        return np.moveaxis(image, 0, self.data_axis) if values.ndim == 2 else image


def extract_voxels(image: Any, mask: Any, data_shape: tuple[int, ...]) -> tuple[Array, VoxelLayout]:
    """Return a column for each voxel that has data and is not masked. `data_shape` is (n,), or () if n is unknown."""
    values = numbers(image, "the data", True)
    if data_shape not in ((), values.shape[-1:], values.shape[:1]):
        raise InputError(
            f"the image has the shape {values.shape}, but its last or first axis must hold the {data_shape[0]} data"
        )
    data_axis = -1 if data_shape in ((), values.shape[-1:]) else 0
    values = np.moveaxis(values, data_axis, 0)
    is_solved = np.asarray(~np.isnan(values).all(axis=0))
    if mask is not None:
        if np.shape(mask) != is_solved.shape:
            raise InputError(f"mask has the shape {np.shape(mask)}, but the image's voxels have {is_solved.shape}")
        is_solved &= ~np.asarray(mask, bool)
    if not is_solved.any():
        raise InputError("every voxel is masked or NaN; True in mask marks a voxel to leave out")
    return values[:, is_solved], VoxelLayout(is_solved, data_axis)
