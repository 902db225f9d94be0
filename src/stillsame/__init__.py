"""Is this still the same model?"""

from stillsame.api.check import check
from stillsame.api.compare import compare
from stillsame.errors import Changed, UsageError
from stillsame.report import Report

__all__ = ["Changed", "Report", "UsageError", "check", "compare"]
