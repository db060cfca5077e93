"""Runs a setuid program that lies in a mount."""

# confined = "same uid"
# unconfined = "another uid"
# mounts = true

import os
import subprocess

from probe import given

uid = int(subprocess.check_output([given("READ_ONLY") + "/setuid-id", "-u"]))
print("same uid" if uid == os.getuid() else "another uid")
