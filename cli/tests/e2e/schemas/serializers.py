"""Publishes with confluent-kafka's serializers, and is their schema registry until its input ends.

python serializers.py REGISTRY_ADDRESS KAFKA FOLDER
"""

import base64
import json
import sys
import threading
import uuid
from datetime import UTC, date, datetime
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import grpc
from confluent_kafka import Producer
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

LOGIN = "reader:pass:word"
SCHEMAS = []

ITEM = {"type": "record", "name": "Item", "namespace": "shop", "fields": [{"name": "name", "type": "string"}]}
ORDER = {
    "type": "record",
    "name": "Order",
    "namespace": "shop",
    "fields": [
        {"name": "number", "type": "long"},
        {"name": "items", "type": {"type": "array", "items": "shop.Item"}},
        {"name": "note", "type": ["null", "string"]},
        {"name": "state", "type": {"type": "enum", "name": "State", "symbols": ["OPEN", "PAID"]}},
        {"name": "total", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}},
        {"name": "day", "type": {"type": "int", "logicalType": "date"}},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "tags", "type": {"type": "map", "values": "bytes"}},
    ],
}
PROTOS = {
    "parts/item.proto": "syntax = 'proto3'; package shop; message Item { string name = 1; }",
    "order.proto": """syntax = 'proto3'; package shop; import 'parts/item.proto'; import 'google/protobuf/timestamp.proto';
        message Refund { int32 cents = 1; }
        message Order { message Line { Item item = 1; google.protobuf.Timestamp paid_at = 2; int32 count = 3; } }""",
}


class Registry(BaseHTTPRequestHandler):
    """The routes that serializers and readers use. A schema's id is its place in `SCHEMAS`, from 1."""

    def do_POST(self):
        _, subject, *is_new = self.route()
        sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        known = [it for it in SCHEMAS if it["subject"] == subject]
        found = [it for it in known if it["schema"] == sent["schema"]]
        if is_new and not found:
            place = {"id": len(SCHEMAS) + 1, "guid": str(uuid.UUID(int=len(SCHEMAS) + 1))}
            found = [{**sent, **place, "subject": subject, "version": len(known) + 1}]
            SCHEMAS.extend(found)
        self.answer(found)

    def do_GET(self):
        match self.route():
            case ["schemas", kind, name]:
                self.answer([it for it in SCHEMAS if str(it[kind[:-1]]) == name])
            case ["subjects", subject, "versions", version]:
                self.answer([it for it in SCHEMAS if (it["subject"], str(it["version"])) == (subject, version)])
            case _:
                self.answer([])

    def route(self):
        return [unquote(part) for part in urlsplit(self.path).path.split("/")[1:]]

    def answer(self, found):
        status, body = (200, found[0]) if found else (404, {"error_code": 40403, "message": "not found"})
        if self.headers["Authorization"] != f"Basic {base64.b64encode(LOGIN.encode()).decode()}":
            status, body = 401, {"error_code": 401, "message": "unauthorized"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def compiled(folder):
    for name, text in PROTOS.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    sys.path.append(str(folder))
    return grpc.protos("order.proto")


def main(address, kafka, folder):
    host, port = address.rsplit(":", 1)
    threading.Thread(target=ThreadingHTTPServer((host, int(port)), Registry).serve_forever, daemon=True).start()
    registry = SchemaRegistryClient({"url": f"http://{address}", "basic.auth.user.info": LOGIN})
    producer, shop = Producer({"bootstrap.servers": kafka, "enable.metrics.push": False}), compiled(Path(folder))
    in_header = {"schema.id.serializer": header_schema_id_serializer}

    def publish(serializer, value, key=None, cut=None):
        headers = []
        key = key and AvroSerializer(registry, '"string"')(key, SerializationContext("orders", MessageField.KEY))
        body = serializer(value, SerializationContext("orders", MessageField.VALUE, headers))
        producer.produce("orders", body[:cut], key, headers=headers)

    registry.register_schema("item", Schema(json.dumps(ITEM), "AVRO"))
    avro = AvroSerializer(registry, Schema(json.dumps(ORDER), "AVRO", [SchemaReference("shop.Item", "item", 1)]))
    order = {"number": 2**53 + 1, "items": [{"name": "tea"}], "note": "<b>für</b> dich", "state": "PAID"}
    order |= {"total": Decimal("-12.30"), "day": date(2026, 1, 31), "at": datetime(2026, 1, 31, 12, tzinfo=UTC)}
    order |= {"tags": {"raw": b"\xff\x00"}}
    line = shop.Order.Line(item={"name": "cup"}, paid_at={"seconds": 1769860800})

    publish(avro, order, key="order-7")
    publish(ProtobufSerializer(shop.Order.Line, registry), line)
    publish(ProtobufSerializer(shop.Refund, registry), shop.Refund(cents=5))
    publish(JSONSerializer('{"title": "Ping", "type": "object"}', registry), {"ping": 1})
    publish(ProtobufSerializer(shop.Order.Line, registry, in_header), line)
    publish(AvroSerializer(registry, json.dumps(ITEM), conf=in_header), {"name": "pot"})
    publish(avro, order, cut=16)
    producer.produce("orders", b"\0\0\0\x03\xe7lost")
    producer.produce("orders", b"plain")
    assert producer.flush(60) == 0
    print("published", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
