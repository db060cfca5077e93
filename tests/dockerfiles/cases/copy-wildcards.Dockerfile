FROM shell
COPY *.txt x?.log .h* optional* /files/
COPY [a-b].txt [^a-z]*.md /classes/
COPY src/*/*.py conf/d* /levels/
COPY src/* /flattened/
COPY note* /only-match
