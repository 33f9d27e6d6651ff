"""Sphinx's settings. `make docs` builds the manual into build/docs."""

import inspect

import ricci

project = "Ricci"
release = ricci.__version__
html_theme = "furo"
html_show_copyright = False

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

# Headings get the anchors that GitHub gives them, so that one link works in both places.
myst_heading_anchors = 3

# Docstrings put code in single backticks, as Markdown does.
default_role = "literal"
napoleon_google_docstring = False
# Types in docstrings are prose, such as "dtype or str", so they must not be taken for cross-references.
napoleon_use_param = False
napoleon_use_rtype = False
# As a plain list, an "Attributes" section can describe several names in one entry.
napoleon_custom_sections = [("Attributes", "params_style")]

autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "inherited-members": "object,BaseException,Exception,OSError,dict,tuple",
    "special-members": "__call__,__getitem__",
}

# Python writes these docstrings itself. The class's own docstring describes such members.
GENERATED = ("Alias for field number", "Call self as a function", "Return self[")


def skip_generated(app, what, name, member, skip, options):
    doc = inspect.getdoc(member) or ""
    return True if doc.startswith(GENERATED) or (name.startswith("__") and not doc) else None


def setup(app):
    app.connect("autodoc-skip-member", skip_generated)
