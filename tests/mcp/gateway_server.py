"""The stdio MCP server behind the gateway in its tests. It runs in a Run, and knows nothing of HTTP.

It has the tools, prompts and resources that the conformance suite asks for, and a few tools for the other
tests. It speaks both kinds of revision, unless its argument is one of these:
- `stateless`: it refuses `initialize`.
- `handshake`: it refuses `server/discover`.
- `silent`: it never answers `server/discover`.
"""

import atexit
import hashlib
import hmac
import itertools
import json
import os
import queue
import socket
import sys
import threading
import time

MODE = sys.argv[1] if len(sys.argv) > 1 else "both"
REVISION, KEY = "2026-07-28", "io.modelcontextprotocol/"
INFO = {"name": "fixture", "version": "1"}
CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"subscribe": True},
    "logging": {},
    "completions": {},
}
# These are only the signatures of the two formats, because no test decodes them.
IMAGE = {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgo="}
AUDIO = {"type": "audio", "mimeType": "audio/wav", "data": "UklGRgAAAABXQVZF"}
STRING, STATE_KEY = {"type": "string"}, os.urandom(16)

tools, prompts, listens, answers, received = {}, {}, {}, {}, []
output_lock, request_ids, released = threading.Lock(), itertools.count(), threading.Event()


class RpcError(Exception):
    def __init__(self, code, message, **data):
        self.error = {"code": code, "message": message, **({"data": data} if data else {})}


def send(**message):
    with output_lock:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def ask_client(request):
    """Sends a request of the earlier revisions, and returns the client's result."""
    request_id = next(request_ids)
    answers[request_id] = queue.SimpleQueue()
    send(id=request_id, **request)
    return answers[request_id].get()


def text(value):
    return {"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}


def say(value):
    return {"content": [text(value)]}


def embedded(uri):
    return {"type": "resource", "resource": {"uri": uri, "mimeType": "text/plain", "text": "embedded"}}


def elicit(**properties):
    schema = {"type": "object", "properties": properties}
    return {"method": "elicitation/create", "params": {"message": "Fill this in", "requestedSchema": schema}}


SAMPLE = {
    "method": "sampling/createMessage",
    "params": {"messages": [{"role": "user", "content": text("Say something")}], "maxTokens": 10},
}
LIST_ROOTS = {"method": "roots/list", "params": {}}


def tool(name, function, **properties):
    schema = {"type": "object", "properties": properties}
    tools[name] = ({"name": name, "description": name, "inputSchema": schema}, function)


def prompt(name, function, *arguments):
    arguments = [{"name": argument, "required": True} for argument in arguments]
    prompts[name] = ({"name": name, "description": name, "arguments": arguments}, function)


def messages(*parts):
    return {"messages": [{"role": "user", "content": part} for part in parts]}


def meta(params, key):
    return params.get("_meta", {}).get(key)


def report_progress(params, progress):
    if (token := meta(params, "progressToken")) is not None:
        send(
            method="notifications/progress",
            params={"progressToken": token, "progress": progress, "total": 100},
        )


def progress(params):
    for value in 0, 50, 100:
        report_progress(params, value)
        # The TypeScript client drops a notification that it reads together with the result.
        time.sleep(0.05)
    return say("done")


def log(params):
    """Logs even if a stateless request has not asked for it, so that the gateway has something to drop."""
    for number in range(3):
        send(method="notifications/message", params={"level": "info", "data": f"line {number}"})
    return say("done")


def announce(kind):
    method = f"notifications/{kind}/list_changed"
    for listen_id, wanted in list(listens.items()):
        if wanted.get(f"{kind}ListChanged"):
            send(method=method, params={"_meta": {KEY + "subscriptionId": listen_id}})
    if not listens:
        send(method=method)
    return say("done")


def needs_sampling(params):
    if "sampling" not in meta(params, KEY + "clientCapabilities"):
        raise RpcError(-32021, "this needs sampling", requiredCapabilities={"sampling": {}})
    return say("done")


def in_rounds(*rounds, finish=say):
    """Returns a handler that asks for each round's inputs, and keeps its place in a signed `requestState`."""

    def state(number):
        return f"{number}.{hmac.new(STATE_KEY, bytes([number]), hashlib.sha256).hexdigest()}"

    def handle(params):
        states = [state(number) for number in range(len(rounds))]
        given = params.get("inputResponses", {})
        if params.get("requestState", states[0]) not in states:
            raise RpcError(-32602, "the state has been changed")
        if not isinstance(given, dict) or not all(isinstance(value, dict) for value in given.values()):
            raise RpcError(-32602, "the responses are malformed")
        number = states.index(params.get("requestState", states[0]))
        number += rounds[number].keys() <= given.keys()
        if number == len(rounds):
            return finish(f"state-ok {json.dumps(given)}")
        return {
            "resultType": "input_required",
            "inputRequests": rounds[number],
            "requestState": states[number],
        }

    return handle


def ask_what_client_supports(params):
    offers = {"sampling": SAMPLE, "elicitation": elicit(name=STRING)}
    declared = meta(params, KEY + "clientCapabilities")
    return in_rounds({name: request for name, request in offers.items() if name in declared})(params)


def wait(params):
    report_progress(params, 0)
    released.wait()
    report_progress(params, 100)
    return say(params["arguments"])


def flood(params):
    data = "x" * params["arguments"].get("bytes", 1 << 16)
    for _ in range(params["arguments"]["count"]):
        send(method="notifications/message", params={"level": "info", "data": data})
    return say("done")


def delay_exit(params):
    atexit.register(time.sleep, params["arguments"]["seconds"])
    return say("done")


def append(params):
    with open("/data/notes", "a+") as notes:
        notes.write(params["arguments"]["text"])
        notes.seek(0)
        return say(notes.read())


def options(*values):
    return [{"const": value, "title": value.upper()} for value in values]


DEFAULTS = elicit(
    name={**STRING, "default": "John Doe"},
    age={"type": "integer", "default": 30},
    score={"type": "number", "default": 95.5},
    status={**STRING, "enum": ["active", "inactive", "pending"], "default": "active"},
    verified={"type": "boolean", "default": True},
)
ENUM = {**STRING, "enum": ["option1", "option2", "option3"]}
ENUMS = elicit(
    untitledSingle=ENUM,
    titledSingle={**STRING, "oneOf": options("value1", "value2")},
    legacyEnum={**STRING, "enum": ["opt1", "opt2"], "enumNames": ["One", "Two"]},
    untitledMulti={"type": "array", "items": ENUM},
    titledMulti={"type": "array", "items": {"anyOf": options("value1", "value2")}},
)
NAME, CONFIRM = {"user_name": elicit(name=STRING)}, {"confirm": elicit(ok={"type": "boolean"})}

tool("test_simple_text", lambda _: say("text"))
tool("test_image_content", lambda _: {"content": [IMAGE]})
tool("test_audio_content", lambda _: {"content": [AUDIO]})
tool("test_embedded_resource", lambda _: {"content": [embedded("test://embedded")]})
tool("test_multiple_content_types", lambda _: {"content": [text("text"), IMAGE, embedded("test://embedded")]})
tool("test_error_handling", lambda _: {**say("failed"), "isError": True})
tool("test_tool_with_logging", log)
tool("test_logging_tool", log)
tool("test_tool_with_progress", progress)
tool("test_sampling", lambda _: say(ask_client(SAMPLE)), prompt=STRING)
tool("test_elicitation", lambda _: say(ask_client(elicit(username=STRING, email=STRING))), message=STRING)
tool("test_elicitation_sep1034_defaults", lambda _: say(ask_client(DEFAULTS)))
tool("test_elicitation_sep1330_enums", lambda _: say(ask_client(ENUMS)))
tool("test_missing_capability", needs_sampling)
tool("test_streaming_elicitation", in_rounds(NAME))
tool("test_trigger_tool_change", lambda _: announce("tools"))
tool("test_trigger_prompt_change", lambda _: announce("prompts"))
for suffix, handler in {
    "elicitation": in_rounds(NAME),
    "sampling": in_rounds({"capital_question": SAMPLE}),
    "list_roots": in_rounds({"client_roots": LIST_ROOTS}),
    "request_state": in_rounds(CONFIRM),
    "tampered_state": in_rounds(CONFIRM),
    "multiple_inputs": in_rounds({**NAME, "greeting": SAMPLE, "client_roots": LIST_ROOTS}),
    "multi_round": in_rounds({"step1": elicit(name=STRING)}, {"step2": elicit(color=STRING)}),
    "capabilities": ask_what_client_supports,
}.items():
    tool(f"test_input_required_result_{suffix}", handler)

tool("echo", lambda params: say(params["arguments"]))
tool(
    "mirrored",
    lambda params: say(params["arguments"]),
    region={**STRING, "x-mcp-header": "Region"},
    limits={"type": "object", "properties": {"rows": {"type": "integer", "x-mcp-header": "Rows"}}},
)
tool("run_id", lambda _: say(socket.gethostname()))
tool("received", lambda _: say({"lines": received, "environment": dict(os.environ)}))
tool("append", append)
tool("wait", wait)
tool("release", lambda _: released.set() or say("done"))
tool("flood", flood)
tool("delay_exit", delay_exit)
tool("crash", lambda _: os._exit(1))

prompt("test_simple_prompt", lambda _: messages(text("text")))
prompt("test_prompt_with_arguments", lambda params: messages(text(params["arguments"])), "arg1", "arg2")
prompt(
    "test_prompt_with_embedded_resource",
    lambda params: messages(embedded(params["arguments"]["resourceUri"])),
    "resourceUri",
)
prompt("test_prompt_with_image", lambda _: messages(IMAGE, text("text")))
prompt(
    "test_input_required_result_prompt",
    in_rounds({"user_context": elicit(context=STRING)}, finish=lambda value: messages(text(value))),
)

RESOURCES = {
    "test://static-text": {"mimeType": "text/plain", "text": "text"},
    "test://static-binary": {"mimeType": "image/png", "blob": IMAGE["data"]},
}


def read_resource(params):
    uri = params["uri"]
    if uri.startswith("test://template/"):
        return {"contents": [{"uri": uri, "mimeType": "text/plain", "text": uri.split("/")[3]}]}
    if uri not in RESOURCES:
        raise RpcError(-32602, "there is no such resource", uri=uri)
    return {"contents": [{"uri": uri, **RESOURCES[uri]}]}


def initialize(params):
    if MODE == "stateless":
        raise RpcError(-32022, f"this speaks only {REVISION}", supported=[REVISION], requested="2025-11-25")
    return {"protocolVersion": params["protocolVersion"], "capabilities": CAPABILITIES, "serverInfo": INFO}


def discover(params):
    if MODE == "handshake":
        raise RpcError(-32601, "there is no such method")
    return {"supportedVersions": [REVISION], "capabilities": CAPABILITIES}


CACHEABLE = {
    "server/discover": discover,
    "tools/list": lambda _: {"tools": [definition for definition, _ in tools.values()]},
    "prompts/list": lambda _: {"prompts": [definition for definition, _ in prompts.values()]},
    "resources/list": lambda _: {
        "resources": [{"uri": it, "name": it, "description": it} for it in RESOURCES]
    },
    "resources/templates/list": lambda _: {
        "resourceTemplates": [{"uriTemplate": "test://template/{id}/data", "name": "template"}]
    },
    "resources/read": read_resource,
}
METHODS = {
    **CACHEABLE,
    # The server accepts these in every revision, so it is the gateway that refuses them in the stateless one.
    **dict.fromkeys(
        ["ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe"], lambda _: {}
    ),
    "initialize": initialize,
    "tools/call": lambda params: tools[params["name"]][1](params),
    "prompts/get": lambda params: prompts[params["name"]][1](params),
    "completion/complete": lambda _: {"completion": {"values": []}},
}


def answer(request_id, method, params):
    try:
        if method not in METHODS:
            raise RpcError(-32601, "there is no such method")
        result = METHODS[method](params)
    except RpcError as failure:
        return send(id=request_id, error=failure.error)
    except KeyError as missing:
        return send(id=request_id, error={"code": -32602, "message": f"{missing} is missing"})
    if meta(params, KEY + "protocolVersion"):
        hints = {"ttlMs": 0, "cacheScope": "public"} if method in CACHEABLE else {}
        result = {"resultType": "complete", "_meta": {KEY + "serverInfo": INFO}, **hints, **result}
    send(id=request_id, result=result)


for line in sys.stdin:
    received.append(line[:2000])
    message = json.loads(line)
    method, params = message.get("method"), message.get("params", {})
    if method is None:
        answers[message["id"]].put(message.get("result") or message["error"])
    elif method == "notifications/cancelled":
        listens.pop(params["requestId"], None)
    elif method == "subscriptions/listen":
        listens[message["id"]] = params["notifications"]
        params = {"_meta": {KEY + "subscriptionId": message["id"]}, "notifications": params["notifications"]}
        send(method="notifications/subscriptions/acknowledged", params=params)
    elif "id" in message and (MODE, method) != ("silent", "server/discover"):
        threading.Thread(target=answer, args=(message["id"], method, params), daemon=True).start()
