"""File formats, named datasets and the store."""

from skelbbc.datasets.sources import data_home, open_data
from skelbbc.datasets.store import Clip, Description, Store, write_store

__all__ = ["Clip", "Description", "Store", "data_home", "open_data", "write_store"]
