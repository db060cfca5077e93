# No script starts with #!, because buildah cannot run one with chroot isolation.
FROM shell
ENV WHO=shell
RUN <<EOF
set -e
mkdir /out
# A comment for the shell.
for number in 1 2; do
  echo $WHO $number >>/out/loop
done
EOF
RUN cat <<EOF >/out/expanded && cat <<'END' >/out/literal
$WHO
EOF
$WHO
END
