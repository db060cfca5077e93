"""Looks in /dev for any device other than the few harmless ones."""

# confined = "none"
# unconfined = "some"

import os
import stat

harmless = {"full", "null", "random", "tty", "urandom", "zero"}
modes = {name: os.lstat("/dev/" + name).st_mode for name in os.listdir("/dev")}
devices = {name for name, mode in modes.items() if stat.S_ISCHR(mode) or stat.S_ISBLK(mode)}
print("some" if devices - harmless else "none")
