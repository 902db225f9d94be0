"""Findings and verdicts as plain data, and the views that read them."""

from stillsame.report.accept import AcceptRules
from stillsame.report.model import CheckResult, Finding, Report, Status, Verdict

__all__ = ["AcceptRules", "CheckResult", "Finding", "Report", "Status", "Verdict"]
