FROM shell
COPY . /context/
