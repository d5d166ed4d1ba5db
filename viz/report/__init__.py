"""An evaluation as one HTML file that works offline."""

from skelbbc.viz.report.examples import Example
from skelbbc.viz.report.gallery import ImageExample
from skelbbc.viz.report.page import write_certificate_report, write_report

__all__ = ["Example", "ImageExample", "write_certificate_report", "write_report"]
