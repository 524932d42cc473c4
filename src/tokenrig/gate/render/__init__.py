"""A gate's result for people and for CI systems. Nothing here decides anything."""

from tokenrig.gate.render.junit import junit
from tokenrig.gate.render.markdown import markdown
from tokenrig.gate.render.terminal import terminal_report

__all__ = ["junit", "markdown", "terminal_report"]
