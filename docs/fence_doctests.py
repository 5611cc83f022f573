"""Shows the doctests of docstrings as code in the API reference."""

import re

import griffe


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            doctest = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
            obj.docstring.value = doctest.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
