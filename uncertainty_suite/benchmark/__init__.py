"""Which monitor should guard this model, with what threshold, and how well will it work?"""

from uncertainty_suite.benchmark.report import write_html
from uncertainty_suite.benchmark.results import Results
from uncertainty_suite.benchmark.runner import run
from uncertainty_suite.pages import Section

__all__ = ["Results", "Section", "run", "write_html"]
