"""Sphinx's settings for the manual."""

import imvpy

project, release = "imvpy", imvpy.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
html_theme, html_title, html_show_copyright = "furo", "imvpy", False
default_role = "code"
myst_heading_anchors = 3
autodoc_default_options = {"members": True, "inherited-members": True, "member-order": "bysource"}
# The docstrings say what each argument accepts.
autodoc_typehints = "none"
numpydoc_show_class_members = False
