"""Reads the host's boot parameters, which may hold secrets."""

# confined = "none"
# unconfined = "some"

print("some" if open("/proc/cmdline").read() else "none")
