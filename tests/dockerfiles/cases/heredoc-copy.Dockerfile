FROM shell
ARG NAME=world
COPY <<EOF /etc/greeting
hello $NAME
  indented
EOF
COPY <<'EOF' /etc/literal
hello $NAME
EOF
COPY --chmod=755 --chown=app:app <<-EOF /opt/script
	#!/bin/sh
	echo from the script
	EOF
COPY <<one.txt <<two.txt /several/
1
one.txt
2
two.txt
