FROM shell
COPY src /src
RUN rm /etc/motd && rm -r /opt/old/deep /src/pkg
RUN rm -r /opt && mkdir -m 700 /opt && echo new >/opt/new
RUN rm /src/main.py && mkdir /src/main.py && rm /lib && mkdir /lib && rmdir /usr/share && touch /usr/share
RUN touch /gone
RUN rm /gone
COPY b.txt /etc/motd
COPY conf /src/pkg
