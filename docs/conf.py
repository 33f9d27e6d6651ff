"""Sphinx's settings. `make docs` builds the manual into build/docs."""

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
napoleon_use_rtype = False
# A class's "Attributes" section would otherwise describe each of those members a second time.
napoleon_use_ivar = True

autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "inherited-members": "object,BaseException,Exception,OSError,dict,tuple",
    "special-members": "__call__,__getitem__",
}
