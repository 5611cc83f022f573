"""Which monitor should guard this model, with what threshold, and how well will it work?"""

from uncertainty_suite.benchmark.report import Section, write_html
from uncertainty_suite.benchmark.results import Results
from uncertainty_suite.benchmark.runner import run

__all__ = ["Results", "Section", "run", "write_html"]
