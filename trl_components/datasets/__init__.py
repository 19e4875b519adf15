"""Logged data: Minari datasets, arrays under D4RL's names, HDF5 files, and the replay of runs."""

from trl_components.datasets.loading import load_dataset
from trl_components.datasets.minari_format import write_minari

__all__ = ["load_dataset", "write_minari"]
