"""`tilewright profile --html`: a profile as one page. It imports none of the compiler."""

from tilewright.cli.page.findings import measured, simulated
from tilewright.cli.page.sections import write_page

__all__ = ["measured", "simulated", "write_page"]
