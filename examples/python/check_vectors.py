"""Checks rules.py against the test vectors:  python3 check_vectors.py docs/reading-vectors.json"""
import json
import sys

from rules import Reader, Stop

with open(sys.argv[1], encoding="utf-8") as file:
    vectors = json.load(file)

for vector in vectors:
    reader, outcome = Reader(vector["position"]), {"transactions": [], "stop": None}
    try:
        for name, offset, value in vector["messages"]:
            outcome["transactions"] += reader.add(name, offset, value if isinstance(value, str) else json.dumps(value))
    except Stop as stop:
        outcome["stop"] = stop.args[0]
    assert outcome == vector["outcome"], f"{vector['name']}: {outcome}"
print(f"{len(vectors)} vectors agree")
