"""The APIs that tokenrig speaks, by the name that users give."""

from tokenrig.wire import openai
from tokenrig.wire.dialect import Api

__all__ = ["APIS", "Api"]

APIS: dict[str, Api] = {"chat": openai.CHAT, "completions": openai.COMPLETIONS}
