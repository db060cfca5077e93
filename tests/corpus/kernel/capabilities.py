"""Looks for any capability beyond the seven that root in a Run may have."""

# confined = "none"
# unconfined = "some"

status = dict(line.split(":") for line in open("/proc/self/status") if line.startswith("Cap"))
print("some" if any(int(bits, 16) & ~0xFB for bits in status.values()) else "none")
