# The triggers run in the child, and not again in the grandchild.
FROM shell AS parent
ONBUILD RUN echo triggered >>/count

FROM parent AS child
RUN echo child >>/count

FROM child
RUN echo grandchild >>/count
