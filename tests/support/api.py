"""Calls any method of the gRPC API by name, from the services' descriptors."""

import importlib
from pathlib import Path

import grpc
from google.protobuf import message_factory
from google.protobuf.json_format import MessageToDict, ParseDict

PROTO = Path(__file__).parents[2] / "proto"

METHODS = {
    method.name: method
    for file in sorted(PROTO.glob("ballast/v1/*.proto"))
    for service in importlib.import_module(
        f"ballast.v1.{file.stem}_pb2"
    ).DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def as_json(message):
    """What the CLI prints for it, which has 64-bit integers as numbers."""

    def unquoted(value, field):
        if isinstance(value, list):
            return [unquoted(each, field) for each in value]
        if field.message_type and field.message_type.GetOptions().map_entry:
            inner = field.message_type.fields_by_name["value"]
            return {key: unquoted(each, inner) for key, each in value.items()}
        if isinstance(value, dict):
            return fields_of(value, field.message_type)
        return (
            int(value) if field.cpp_type in (field.CPPTYPE_INT64, field.CPPTYPE_UINT64) else value
        )

    def fields_of(values, descriptor):
        return {k: unquoted(v, descriptor.fields_by_name[k]) for k, v in values.items()}

    options = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
    return fields_of(MessageToDict(message, **options), message.DESCRIPTOR)


class Api:
    def __init__(self, cluster):
        # With a pool of its own, a new channel has no back-off from another's failures.
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        self.channel = grpc.insecure_channel(cluster.info["address"], options)
        self.token = Path(cluster.info["token_file"]).read_text()

    def open(self, method_name, /, secret=None, **fields):
        """With no `secret` it calls as the admin, and with "" it sends no token."""
        method = METHODS[method_name]
        request = ParseDict(fields, message_factory.GetMessageClass(method.input_type)())
        make = self.channel.unary_stream if method.server_streaming else self.channel.unary_unary
        secret = self.token if secret is None else secret
        return make(
            f"/{method.containing_service.full_name}/{method_name}",
            type(request).SerializeToString,
            message_factory.GetMessageClass(method.output_type).FromString,
        )(request, metadata=[("authorization", f"Bearer {secret}")] if secret else [], timeout=60)

    def __call__(self, method_name, /, secret=None, **fields):
        response = self.open(method_name, secret, **fields)
        return list(response) if METHODS[method_name].server_streaming else response

    def code(self, method_name, /, secret=None, **fields):
        try:
            self(method_name, secret, **fields)
        except grpc.RpcError as error:
            return error.code().name
        return "OK"
