FROM shell
COPY . /context
COPY src /src
COPY *.log *.txt /wildcards/
