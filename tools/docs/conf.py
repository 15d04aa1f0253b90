"""Sphinx's settings for the Python reference."""

project = "MaskL"
root_doc = "python"
extensions = ["sphinx.ext.autodoc"]
default_role = "code"
html_sidebars: dict[str, list[str]] = {"**": []}
html_theme_options = {"page_width": "60em"}
autodoc_default_options = {"members": True, "special-members": "__call__"}
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
python_maximum_signature_line_length = 100
