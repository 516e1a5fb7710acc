"""The systems, assembled from shared parts."""

from sed.models.attention import Prediction
from sed.models.detector import SYSTEMS, Detector, System, predict

__all__ = ["SYSTEMS", "Detector", "Prediction", "System", "predict"]
