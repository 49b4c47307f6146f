"""`tilewright profile --html`: a profile as one page. It imports none of the compiler."""

from tilewright.reports.profile.findings import measured_findings, simulated_findings
from tilewright.reports.profile.sections import write_page

__all__ = ["measured_findings", "simulated_findings", "write_page"]
