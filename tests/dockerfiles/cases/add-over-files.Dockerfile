# An archive is merged with what is there. An archive inside a folder stays packed.
FROM shell
ADD update.tar /opt/
ADD archives /packed
ADD a.txt conf /mixed/
WORKDIR /work
ADD archives/plain.tar .
ADD --chown=app:staff --chmod=640 b.txt owned
