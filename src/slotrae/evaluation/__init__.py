"""Scores models, and anyone's saved predictions, by stated protocols."""

from slotrae.evaluation.comparison import compare
from slotrae.evaluation.protocols import PROTOCOLS
from slotrae.evaluation.result import Result
from slotrae.evaluation.runner import evaluate
from slotrae.evaluation.statistics import PairedTest

__all__ = ["PROTOCOLS", "PairedTest", "Result", "compare", "evaluate"]
