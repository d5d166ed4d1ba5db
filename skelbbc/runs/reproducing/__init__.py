"""Published tables, made again."""

from skelbbc.runs.reproducing.workflow import reproduce

__all__ = ["reproduce"]
