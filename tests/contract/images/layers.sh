#!/bin/sh
# Makes the OCI layout `layout`, whose image `one` has three layers, and unpacks it to `expected/rootfs`.
set -eu
attribute() { python3 -c 'import os, sys; os.setxattr(sys.argv[1], sys.argv[2], bytes.fromhex(sys.argv[3]))' "$@"; }

umoci init --layout layout
umoci new --image layout:one
umoci unpack --image layout:one bundle
gcc -static -O -o bundle/rootfs/dump_tree dump_tree.c
(
  cd bundle/rootfs
  mkdir -p etc app/kept gone/deep emptied/sub was-folder usr/lib
  echo 'root:x:0:0::/root:/bin/sh' >etc/passwd
  echo 'app:x:1234:4321::/app:/bin/sh' >>etc/passwd
  for name in app/kept/a app/doomed gone/deep/b emptied/c emptied/sub/d was-folder/e was-file "app/$(printf %0150d 7) é"; do
    echo "$name" >"$name"
  done
  ln app/kept/a app/twin
  ln -s usr/lib lib
  mkfifo app/pipe
  chown -R 1234:4321 app
  chmod 6755 app/kept/a
  chmod 1777 emptied
  attribute app/kept/a user.lines 610a620a00ff
  attribute app/kept user.folder 31
  attribute dump_tree security.capability 0000000202000000000000000000000000000000
  touch -d 2001-02-03T04:05:06Z app/kept app/kept/a
)
umoci repack --refresh-bundle --image layout:one bundle
(
  cd bundle/rootfs
  rm -r app/doomed gone was-folder was-file
  echo now a file >was-folder
  mkdir was-file
  echo beyond a link >lib/added
  chmod 750 app/kept
)
umoci repack --image layout:one bundle
# The opaque whiteout comes after a file of its own layer, which it must not delete.
mkdir -p third/emptied
touch third/emptied/new third/emptied/.wh..wh..opq
tar -C third --no-recursion -cf third.tar emptied emptied/new emptied/.wh..wh..opq
umoci raw add-layer --image layout:one third.tar
umoci config --image layout:one --config.user app --config.workingdir /app --config.env GREETING=hello
umoci unpack --image layout:one expected
