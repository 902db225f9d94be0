"""Is this still the same model?"""

from stillsame.errors import Changed, UsageError
from stillsame.report import Report

__all__ = ["Changed", "Report", "UsageError"]
