"""Validates OCSF events on standard input against the published schema, and prints the class of each."""

import json
import sys

from jsonschema import Draft202012Validator  # type: ignore[import-untyped,unused-ignore]
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

validators: dict[int, Draft202012Validator] = {}
for line in sys.stdin:
    event = json.loads(line)
    if event["class_uid"] not in validators:
        schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=event["metadata"]["version"]))
        name = schema.lookup_class_name_from_uid(event["class_uid"])
        validators[event["class_uid"]] = Draft202012Validator(schema.get_class_schema(name, event["metadata"]["profiles"]))
    validators[event["class_uid"]].validate(event)
    print(event["class_uid"])
