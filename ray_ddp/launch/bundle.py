"""Recipes stored in format 1 refer to this name by its path, so it must keep importing."""

from ray_ddp.packaging.bundle import _data_not_kept

__all__ = ["_data_not_kept"]
