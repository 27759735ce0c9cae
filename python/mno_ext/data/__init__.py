"""Data in the grouped and rows layouts: the dataset, its files, splits and batches."""

from mno_ext.data.dataset import Dataset, Samples
from mno_ext.data.files import load_data, save_arrays, save_data
from mno_ext.data.formats.writer import ArrayWriter, write_arrays
from mno_ext.data.split import Split, split_data

__all__ = [
    "ArrayWriter",
    "Dataset",
    "Samples",
    "Split",
    "load_data",
    "save_arrays",
    "save_data",
    "split_data",
    "write_arrays",
]
