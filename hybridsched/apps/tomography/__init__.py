"""The tomographic reconstructor of multi-object adaptive optics."""

from hybridsched.apps.tomography.covariance import covariances
from hybridsched.apps.tomography.files import load
from hybridsched.apps.tomography.reconstruction import Reconstruction, reconstruct
from hybridsched.apps.tomography.system import GuideStar, Layer, System

__all__ = ["GuideStar", "Layer", "Reconstruction", "System", "covariances", "load", "reconstruct"]
