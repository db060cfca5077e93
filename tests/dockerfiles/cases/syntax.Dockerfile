# syntax=docker/dockerfile:1

  # An indented comment.
from shell as lower
	Run echo one \
# A comment inside an instruction.
    two \

    three >/continued
run echo 'a # is no comment here' >/hash && echo trailing \   
  spaces >/trailing
env	TABBED=yes
copy   a.txt    /spaced
