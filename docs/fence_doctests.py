"""For the API reference: shows doctests as code, and required arguments as required."""

import re

import griffe


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj, **kwargs):
        if obj.docstring:
            doctest = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
            obj.docstring.value = doctest.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_attribute_instance(self, *, attr, **kwargs):
        if str(attr.value) == "field()":  # a required argument, which would seem to have a default
            attr.value = None
