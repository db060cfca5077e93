"""The size of the pieces in which the SDK copies data."""

# The most data in one message to the daemon, and in one read of a local file or socket.
CHUNK_BYTES = 1 << 20
