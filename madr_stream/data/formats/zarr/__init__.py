"""Zarr stores of formats 2 and 3."""
