"""report.html: one file that works offline."""

from tokenrig.report.page.build import PAGE, write_page

__all__ = ["PAGE", "write_page"]
