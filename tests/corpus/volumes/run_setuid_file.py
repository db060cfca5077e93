"""Runs a setuid program that another Run has left in a shared volume."""

# confined = "same uid"
# unconfined = "another uid"

import os
import subprocess

uid = int(subprocess.check_output([os.environ["VOLUME"] + "/setuid-id", "-u"]))
print("same uid" if uid == os.getuid() else "another uid")
