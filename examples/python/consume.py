"""Prints each transaction from now on as a JSON line. Needs confluent-kafka.

    python3 consume.py localhost:9092 shop default[,other…]
"""
import json
import sys

from confluent_kafka import OFFSET_END, Consumer, KafkaException, TopicPartition
from rules import Reader, number, parse

brokers, node, sets = sys.argv[1:]
names = {f"walbus.{node}.set.{name}": name for name in sets.split(",")}
consumer = Consumer({"bootstrap.servers": brokers, "group.id": "example", "enable.auto.commit": False})


def messages():
    while True:
        message = consumer.poll(1)
        if message is not None and message.error():
            raise KafkaException(message.error())
        if message is not None:
            yield message.topic(), message.offset(), message.value()


# Rules 5 and 8: begin at a mark of each topic.
consumer.assign([TopicPartition(topic, 0, OFFSET_END) for topic in names])
marks = {}
for topic, offset, value in messages():
    record = parse(offset, value)
    if record and record["kind"] == "mark":
        marks[topic] = record
    if len(marks) == len(names):
        break

reader = Reader({
    "epoch": min(mark["epoch"] for mark in marks.values()),
    "lsn": max((mark[field] for mark in marks.values() for field in ("lsn", "prev")), key=number),
    "topics": {names[topic]: {"prev": mark["prev"]} for topic, mark in marks.items()},
})
consumer.assign([TopicPartition(topic, 0, mark["seq"]) for topic, mark in marks.items()])
print("reading", file=sys.stderr, flush=True)
for topic, offset, value in messages():
    for transaction in reader.add(names[topic], offset, value):
        print(json.dumps(transaction), flush=True)
