"""Pictures of a recording, drawn by Graphviz."""

from .errors import ExportError
from .export import Exported, export

__all__ = ["ExportError", "Exported", "export"]
