"""A run's report: one HTML file that needs no network and runs no script."""

from training.reporting.report.page import write_report

__all__ = ["write_report"]
