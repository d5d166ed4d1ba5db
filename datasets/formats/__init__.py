"""Readers of single files. Each gives a `Recording`, or raises `DataError` with the file and the line."""
