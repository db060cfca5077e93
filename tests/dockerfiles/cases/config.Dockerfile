FROM shell
MAINTAINER Someone <someone@example.com>
LABEL one=1 "two words"="a \"quoted\" value" empty=""
LABEL one=replaced \
      org.example.multi="first \
second"
ENV PORT=8080
EXPOSE 80 53/udp $PORT
STOPSIGNAL SIGQUIT
HEALTHCHECK --interval=1m30s --timeout=3s --start-period=5s --retries=2 CMD test -e /etc/motd || exit 1
USER 1200:50
