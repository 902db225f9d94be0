"""Is this still the same model?"""

from stillsame.api.check import check
from stillsame.api.compare import compare
from stillsame.api.generation import check_generation
from stillsame.api.reproducible import reproducible
from stillsame.api.resume import check_resume
from stillsame.api.summary import summary
from stillsame.api.unchanged import unchanged
from stillsame.errors import Changed, UsageError
from stillsame.report import Report
from stillsame.report.summary import Summary

__all__ = [
    "Changed",
    "Report",
    "Summary",
    "UsageError",
    "check",
    "check_generation",
    "check_resume",
    "compare",
    "reproducible",
    "summary",
    "unchanged",
]
