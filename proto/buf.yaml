version: v2
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
    - WIRE
  # Only the bytes of the agent's private protocol must stay compatible, and WIRE checks those.
  ignore_only:
    FILE:
      - sandboxd/agent
