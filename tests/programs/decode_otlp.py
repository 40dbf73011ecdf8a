"""Decodes the OTLP requests in the named files, and prints each log record as a line of JSON."""

import json
import sys
from pathlib import Path
from typing import Any

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest


def plain(attributes: Any) -> dict[str, str | int]:
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}


for name in sys.argv[1:]:
    for logs in ExportLogsServiceRequest.FromString(Path(name).read_bytes()).resource_logs:
        for record in (record for scope in logs.scope_logs for record in scope.log_records):
            fields = {"name": record.event_name, "time": record.time_unix_nano, "severity": record.severity_number}
            body = json.loads(record.body.string_value)
            print(json.dumps({**plain(logs.resource.attributes), **plain(record.attributes), **fields, "body": body}))
