"""Pictures of a recording, drawn by Graphviz.

`choosing` lists them, `disclosure` says what they may show, `figures` composes each out of `parts`,
`graphviz` places and paints it, and `output` writes it.
"""

from ..errors import ExportError
from .export import Exported, export

__all__ = ["ExportError", "Exported", "export"]
