"""CPU cost of decoding replies: for each token, and for one very long event.

Run with: python benchmarks/decode.py
"""

import statistics
import time

from tokenrig.wire.apis import APIS
from tokenrig.wire.reply import ReplyDecoder

WORDS = [" the", " of", " and", " to", " in", " is", " that"]
TOKENS = 512
MIB = 1024 * 1024


def event(api: str, rest: str) -> bytes:
    kind = "chat.completion.chunk" if api == "chat" else "text_completion"
    return (
        f'data: {{"id":"cmpl-{0:032x}","object":"{kind}","created":1798000000,"model":"referee",{rest}}}\n\n'.encode()
    )


def token(api: str, text: str, finish: str = "null") -> bytes:
    output = f'"delta":{{"content":"{text}"}}' if api == "chat" else f'"text":"{text}"'
    return event(api, f'"choices":[{{"index":0,{output},"logprobs":null,"finish_reason":{finish}}}]')


def stream(api: str) -> list[bytes]:
    usage = event(api, f'"choices":[],"usage":{{"prompt_tokens":9,"completion_tokens":{TOKENS}}}')
    last = token(api, " end", '"length"') + usage + b"data: [DONE]\n\n"
    return [*(token(api, WORDS[k % len(WORDS)]) for k in range(TOKENS - 1)), last]


def cpu_seconds(api: str, pieces: list[bytes], batch: int, events: int, repeats: int) -> float:
    """The median cost of one whole reply, from creating its decoder to finishing it."""
    stamps = list(range(len(pieces)))
    feeds = [(pieces[k : k + batch], stamps[k : k + batch]) for k in range(0, len(pieces), batch)]
    costs = []
    for _ in range(repeats):
        start = time.process_time()
        decoder = ReplyDecoder(
            APIS[api], stream=True, status=200, content_type="text/event-stream", content_encoding=""
        )
        for some_pieces, some_stamps in feeds:
            decoder.feed(some_pieces, some_stamps, {})
        reply = decoder.finish(len(pieces))
        costs.append(time.process_time() - start)
        if reply.failure or len(reply.event_ns) != events:
            raise SystemExit(f"wrong result: {len(reply.event_ns)} events, {reply.failure}")
    return statistics.median(costs)


def main() -> None:
    for api in ("chat", "completions"):
        for batch in (1, 16, 64, 128):
            cost = cpu_seconds(api, stream(api), batch, TOKENS, repeats=100)
            print(f"{api:12} {batch:4} reads a feed  {cost / TOKENS * 1e6:6.2f} us/token")
    for size in (1, 4, 16, 48):
        line = token("chat", "a" * (size * MIB), '"stop"')
        pieces = [line[k : k + 16384] for k in range(0, len(line), 16384)]
        cost = cpu_seconds("chat", pieces, 64, 1, repeats=3)
        print(f"one event of {size:2} MiB in 16 KiB reads  {cost * 1e3:6.1f} ms  {cost * 1e3 / size:5.2f} ms/MiB")


if __name__ == "__main__":
    main()
