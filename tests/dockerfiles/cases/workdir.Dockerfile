FROM shell
WORKDIR /a
WORKDIR b/c
WORKDIR ../d
ENV PLACE="with space"
WORKDIR $PLACE
WORKDIR /lib/through-a-link
RUN pwd -P >here
USER app:staff
WORKDIR /home/app/project
WORKDIR /opt
