# Options: --build-arg FLAVOR=spicy
FROM onbuild
RUN echo $TRIGGERED >child
