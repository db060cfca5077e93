"""Runs a setuid program inside a mount."""

# confined = "same uid"
# unconfined = "another uid"
# mounts = true

import os
import subprocess

from probe import fixture_value

uid = int(subprocess.check_output([fixture_value("READ_ONLY") + "/setuid-id", "-u"]))
print("same uid" if uid == os.getuid() else "another uid")
