"""The image domain: augmentation, corruptions and the perceptual distance."""

from skelbbc.image.distance import ImageDistance
from skelbbc.image.domain import Border, ImageDomain

__all__ = ["Border", "ImageDistance", "ImageDomain"]
