#!/usr/bin/env python3
"""Print a Mooncake trace several times over, each copy later than the last and with blocks of its own.

longer_trace.py TRACE COPIES > longer.jsonl
"""

import json
import sys
from pathlib import Path

rows = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()]
span = rows[-1]["timestamp"] + 3000
blocks = max(max(row["hash_ids"]) for row in rows) + 1
for copy in range(int(sys.argv[2])):
    for row in rows:
        ids = [block + copy * blocks for block in row["hash_ids"]]
        print(json.dumps(row | {"timestamp": row["timestamp"] + copy * span, "hash_ids": ids}))
