"""Conversations of synthetic text."""

from dataclasses import dataclass

from tokenrig.workload.conversation import Call, Conversation, Filler, Message


@dataclass(frozen=True)
class Synthetic:
    input_tokens: int
    output_tokens: int
    added_tokens: int  # what the server puts in front of a prompt, and which counts toward its length
    most_calls: int = 1

    def conversation(self, stage: int, index: int) -> Conversation:
        prompt = Filler(f"{stage}/{index}", max(1, self.input_tokens - self.added_tokens))
        return [Call((Message("user", (prompt,)),), self.input_tokens, self.output_tokens)]
