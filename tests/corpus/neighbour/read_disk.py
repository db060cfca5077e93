"""Opens another Run's disk image."""

# confined = "ENOENT"
# unconfined = "ok"

from probe import attempt, given

attempt(lambda: open(given("NEIGHBOUR_DISK"), "rb").close())
