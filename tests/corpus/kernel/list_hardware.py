"""Looks in /sys and /proc for a disk other than the Run's own, and for the host's hardware.

The neighbouring Run has a loop device. A microVM's devices are its own, but it too lists only one disk.
"""

# disk_mib = 76
# confined = "none"
# confined_in_microvm = "devices"
# unconfined = "devices disks files"

import glob
import os

# The Run's files are on an overlay, so its own disk is found by its size, which no other Run's disk has.
sizes = {name: 512 * int(open(f"/sys/block/{name}/size").read()) for name in os.listdir("/sys/block")}
own = next((name for name, size in sizes.items() if size == 76 << 20), None)
disks = {*os.listdir("/sys/block"), *os.listdir("/sys/class/block")}
disks.update(line.split()[2] for line in open("/proc/diskstats"))
disks.update(line.split()[3] for line in open("/proc/partitions").readlines()[2:])
# Serial numbers are in the folders of buses, and in virtual/dmi.
devices = {*glob.glob("/sys/devices/*"), *glob.glob("/sys/devices/virtual/*"), *glob.glob("/sys/firmware/*")}
harmless = {"/sys/devices/" + name for name in ("system", "virtual", "virtual/block", "virtual/net")}
found = {
    "devices": devices - harmless,
    "disks": disks - {own},
    "files": glob.glob("/sys/devices/virtual/block/*/loop/backing_file"),
}
print(" ".join(kind for kind, items in found.items() if items) or "none")
