"""Reports on runs and studies. Importing this needs neither torch nor matplotlib. docs/reports.md describes them."""

from fedflower.report.writing import write_report

__all__ = ["write_report"]
