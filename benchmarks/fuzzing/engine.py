"""One libFuzzer process, which notes each finding and carries on."""

import hashlib
import os
import signal
import sys
import traceback
from importlib import import_module
from pathlib import Path

from fuzzing import OPTION_BYTES, ROOT
from fuzzing.material import words_in
from fuzzing.mutation import mutator

SLOW_CPU_S = 5
MAX_INPUT_BYTES = 8192


class Forbidden(BaseException):
    """Not an Exception, so that no parser can swallow it."""


def _too_slow(number, frame):
    raise Forbidden(f"over {SLOW_CPU_S} CPU seconds")


def _guarded(target):
    """The target, with a time limit, no network, and no files but those of its own folder and of imports."""
    allowed = tuple(os.path.join(folder, "") for folder in (os.getcwd(), sys.prefix, sys.base_prefix, ROOT / "src"))
    running = False

    def audit(event, arguments):
        if not running:
            return
        if event.startswith(("socket.", "subprocess.", "os.system")):
            raise Forbidden(event)
        if event == "open" and not isinstance(path := arguments[0], int):
            path = os.path.abspath(os.fsdecode(path))
            if not path.startswith(allowed) and "zoneinfo" not in path:
                raise Forbidden(f"opened {path}")

    def run(content):
        nonlocal running
        running = True
        signal.setitimer(signal.ITIMER_VIRTUAL, SLOW_CPU_S)
        try:
            target.run(content[:OPTION_BYTES].ljust(OPTION_BYTES, b"\0"), content[OPTION_BYTES:])
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            running = False

    sys.addaudithook(audit)
    signal.signal(signal.SIGVTALRM, _too_slow)
    return run


def replay(name, content):
    _guarded(import_module(f"fuzzing.{name}"))(content)


def _site(error):
    frames = traceback.extract_tb(error.__traceback__)
    ours = [frame for frame in frames if frame.filename.startswith(str(ROOT / "src"))]
    frame = (ours or frames)[-1]
    return f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"


def main(name, seconds, work):
    import atheris

    target = import_module(f"fuzzing.{name}")
    files = [path for pattern in target.PARSERS for path in (ROOT / "src/tokenrig").glob(pattern)]
    corpus, words = work / "corpus", sorted(words_in(files))
    corpus.mkdir(exist_ok=True)
    for seed in target.seeds():
        (corpus / hashlib.sha1(seed).hexdigest()).write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words)
    (work / "dictionary").write_text("".join(f'"{word}"\n' for word in escaped))
    _instrument(atheris, set(map(str, files)))
    run = _guarded(target)

    def one_input(content):
        try:
            run(content)
        except (Exception, Forbidden) as error:
            saved = work / "findings" / _site(error)
            if not saved.exists():
                saved.write_bytes(content)
                saved.with_suffix(".txt").write_text(traceback.format_exc(), errors="backslashreplace")

    flags = {
        "max_total_time": seconds,
        "max_len": MAX_INPUT_BYTES,
        "len_control": 0,
        "timeout": 120,
        "report_slow_units": 120,
        "rss_limit_mb": 1024,
        "dict": work / "dictionary",
        "artifact_prefix": f"{work / 'findings'}/",
        "print_final_stats": 1,
    }
    arguments = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    # atheris.Mutate is replaced when fuzzing starts, so it is looked up late.
    atheris.Setup(arguments, one_input, custom_mutator=mutator(lambda *given: atheris.Mutate(*given), words))
    atheris.Fuzz()


def _instrument(atheris, files):
    import gc
    from types import FunctionType

    for function in gc.get_objects():
        if type(function) is FunctionType and function.__code__.co_filename in files:
            atheris.instrument_func(function)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
