"""The rules for reading in docs/records.md, by their numbers. Each transaction is held in memory."""
import json
from collections import deque


class Stop(Exception):
    """Reading cannot go on. The first argument is "gap" or "version"."""


def number(lsn):
    high, low = (lsn or "0/0").split("/")
    return int(high, 16) << 32 | int(low, 16)


def parse(offset, value):
    """None for what rules 1 and 2 pass over."""
    try:
        record = json.loads(value)
        if record["seq"] != offset or not isinstance(record["v"], int):
            return None
    except (ValueError, KeyError, TypeError):
        return None
    if record["v"] != 1:
        raise Stop("version", f"format version {record['v']} at offset {offset}")
    return record if record.get("kind") in ("transaction", "mark", "start") else None


class Topic:
    def __init__(self, epoch, prev):
        self.epoch, self.prev = epoch, prev
        self.parts, self.whole, self.shown = [], deque(), 0

    def add(self, record):
        part = record.get("part", 0)
        if record["kind"] == "start":  # 4
            self.parts = []
        if (record["epoch"], record["prev"], part) != (self.epoch, self.prev, len(self.parts)):  # 3
            raise Stop("gap", f"a gap before offset {record['seq']}")
        if record["kind"] == "transaction":
            self.parts.append(record)
            if not record["last"]:
                return
            self.whole.append({**record, "changes": list(self.changes())})
            self.parts, self.prev = [], record["lsn"]
        self.shown = max(self.shown, number(record.get("lsn")))

    def changes(self):
        text = ""
        for part in self.parts:
            yield from part["changes"]
            text += part.get("fragment", {}).get("text", "")
            if part.get("fragment", {}).get("last"):
                yield json.loads(text)
                text = ""


def unite(a, b):  # 7
    if a["op"] not in ("insert", "update", "delete"):
        return b if a["op"] == "barrier" else a
    both = {**a, **b, "op": a["op"] if a["op"] == b["op"] else "update"}
    for name in both.keys() & {"row", "old"}:
        both[name] = {**a.get(name, {}), **b.get(name, {})}
    both.pop("unchanged", None)
    absent = {name for name in a.get("unchanged", []) + b.get("unchanged", []) if name not in both["row"]}
    return {**both, "unchanged": sorted(absent)} if absent else both


class Reader:
    def __init__(self, position):
        self.done = number(position["lsn"])
        self.topics = {name: Topic(position["epoch"], at["prev"]) for name, at in position["topics"].items()}

    def add(self, name, offset, value):
        """Takes a message of one set, and yields the transactions that it completes."""
        record = parse(offset, value)
        if record:
            self.topics[name].add(record)
        while heads := {name: topic.whole[0] for name, topic in self.topics.items() if topic.whole}:
            first = min(heads.values(), key=lambda head: number(head["lsn"]))  # 6
            awaited = [(self.topics[name], number(lsn)) for name, lsn in first["after"].items() if name in self.topics]
            if any(lsn > max(topic.shown, self.done) for topic, lsn in awaited):
                return
            carriers = {name: self.topics[name].whole.popleft() for name in heads if heads[name]["lsn"] == first["lsn"]}
            if number(first["lsn"]) <= self.done:  # 8
                continue
            changes = {}
            for change in (change for head in carriers.values() for change in head["changes"]):
                changes[change["n"]] = unite(changes[change["n"]], change) if change["n"] in changes else change
            self.done = number(first["lsn"])
            yield {
                "lsn": first["lsn"],
                "sequences": {name: head["seq"] for name, head in carriers.items()},
                "changes": [changes[n] for n in sorted(changes)],
            }
