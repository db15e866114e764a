"""Sphinx settings. Build with ``sphinx-build -W docs docs/_build``."""

import sklearn_eigenpro

project = "sklearn_eigenpro"
copyright = "the sklearn_eigenpro developers"
release = sklearn_eigenpro.__version__

extensions = [
    "sphinx.ext.autodoc",
    "numpydoc",
    "sphinx_gallery.gen_gallery",
]
exclude_patterns = ["_build"]
html_theme = "furo"
html_title = "sklearn_eigenpro"

autodoc_typehints = "none"
numpydoc_show_class_members = False
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "gallery",
    "within_subsection_order": "FileNameSortKey",
    "download_all_examples": False,
    "write_computation_times": False,
    "abort_on_example_error": True,
}
