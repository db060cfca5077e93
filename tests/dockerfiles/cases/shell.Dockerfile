# The base of the other cases, which is built first.
FROM scratch
ADD base.tar /
ENV PATH=/bin BASE=yes
CMD ["sh"]
