"""The asyncio implementation of the SDK. The blocking classes run this same code on a background thread.

The public classes are in `client`, `run`, `call`, `code`, `files`, `watch`, `forward` and `mcp`. They send
their requests through `connection`, which owns the gRPC channel and the retry rules, and which takes the
address and the credentials from `endpoint`. `output`, `stdin` and `upload` transfer bytes in a way that
survives a broken connection. `images` and `build` do the work of the client's methods for images. `tasks`
makes cleanup survive cancellation, and `fleet` has what is needed only behind a proxy.
"""
