"""The result file, and its name."""

import json
import math
import os
from datetime import datetime
from pathlib import Path
from typing import Any

from tokenrig.compat.bench_serve.options import Options
from tokenrig.errors import TokenrigError


def prepare_folder(options: Options) -> Path:
    """Made before the run, so that a bad place costs no measurement."""
    args = options.args
    file = Path(args.result_dir or "", args.result_filename or "result")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise TokenrigError(f"cannot make {file.parent} ({error.strerror}); change --result-dir") from None
    if args.result_filename and os.path.isdir(file):
        raise TokenrigError(f"{file} is a folder; give --result-filename the name of a file")
    return file.parent


def save(options: Options, figures: dict[str, Any]) -> None:
    args = options.args
    date = datetime.now().strftime("%Y%m%d-%H%M%S")
    result = {
        "date": date,
        **({"endpoint_type": args.backend, "label": args.label} if options.vllm else {}),
        "backend": args.backend,
        "model_id": args.model,
        "tokenizer_id": None if args.skip_tokenizer_init else args.tokenizer or args.model,
        "num_prompts": args.num_prompts,
        **options.metadata,
        "request_rate": "inf" if math.isinf(args.request_rate) else args.request_rate,
        "burstiness": args.burstiness,
        "max_concurrency": args.max_concurrency,
        **figures,
    }
    cap = f"-concurrency{args.max_concurrency}" if args.max_concurrency else ""
    name = f"{args.label or args.backend}-{args.request_rate}qps{cap}-{args.model.split('/')[-1]}-{date}.json"
    path = Path(args.result_dir or "", args.result_filename or name)
    try:
        with path.open("a" if args.append_result else "w", encoding="utf-8") as file:
            file.write(("\n" if args.append_result and file.tell() else "") + json.dumps(result))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise TokenrigError(f"cannot write {path} ({cause}); the measurements are in the run directory") from None
