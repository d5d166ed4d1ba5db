"""File formats, named datasets and the store."""

from skelbbc.datasets.exporting import export
from skelbbc.datasets.fetching import fetch
from skelbbc.datasets.images.pictures import read_image
from skelbbc.datasets.options import DataOptions
from skelbbc.datasets.reports import describe, overview
from skelbbc.datasets.sources import data_home, open_data, prepare
from skelbbc.datasets.store import Clip, Description, Store
from skelbbc.datasets.store_writing import write_store

__all__ = [
    "Clip",
    "DataOptions",
    "Description",
    "Store",
    "data_home",
    "describe",
    "export",
    "fetch",
    "open_data",
    "overview",
    "prepare",
    "read_image",
    "write_store",
]
