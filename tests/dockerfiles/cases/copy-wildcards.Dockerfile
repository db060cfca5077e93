FROM shell
COPY *.txt /star/
COPY x?.log /question/
COPY [a-b].txt [^a-z]*.md /classes/
COPY .h* /hidden/
COPY src/*/*.py /levels/
COPY conf/d* /folder-contents/
COPY src/* /flattened/
COPY a.txt optional* /optional/
COPY note* /only-match
