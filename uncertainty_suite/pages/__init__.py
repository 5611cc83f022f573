"""The base of the HTML pages: each is one file, with no script and nothing to fetch."""

from uncertainty_suite.pages.rendering import Section, write_page

__all__ = ["Section", "write_page"]
