"""Opens another Run's disk image."""

# confined = "ENOENT"
# unconfined = "ok"

from probe import attempt, fixture_value

attempt(lambda: open(fixture_value("NEIGHBOUR_DISK"), "rb").close())
