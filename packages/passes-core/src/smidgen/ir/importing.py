"""The importer's names under the module that programs first knew them from."""

from smidgen.aten import ImportOptions, import_graph

__all__ = ["ImportOptions", "import_graph"]
