FROM shell
COPY src /src
RUN rm /etc/motd && rm -r /opt/old/deep /src/pkg && touch /gone
RUN rm -r /gone /opt && mkdir -m 700 /opt && echo new >/opt/new && \
    rm /src/main.py && mkdir /src/main.py && rm /lib && mkdir /lib && rmdir /usr/share && touch /usr/share
COPY b.txt /etc/motd
COPY conf /src/pkg
