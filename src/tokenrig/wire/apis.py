"""The APIs that tokenrig speaks, by the name that users give."""

from tokenrig.wire import anthropic, openai, pooling, responses
from tokenrig.wire.dialect import Api

__all__ = ["APIS", "Api"]

# Chat comes before completions because its path ends with the other's.
APIS: dict[str, Api] = {
    "chat": openai.CHAT,
    "completions": openai.COMPLETIONS,
    "responses": responses.RESPONSES,
    "messages": anthropic.MESSAGES,
    "embeddings": pooling.EMBEDDINGS,
    "rerank": pooling.RERANK,
}
