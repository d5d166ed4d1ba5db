"""Pictures of plain results. Nothing here computes a metric."""

from skelbbc.viz.clips import Panel, write_gif

__all__ = ["Panel", "write_gif"]
