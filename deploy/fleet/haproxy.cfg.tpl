{{- $nodes := nomadService "sandboxd" -}}
global
  user nobody
  maxconn 4096
  # A stream's whole window must fit, or one slow reader stalls its connection. So must a CreateRun, for its key.
  tune.bufsize 131072
  tune.h2.initial-window-size 65535
  tune.h2.max-concurrent-streams 1024

defaults
  mode http
  timeout connect 1s
  timeout http-request 10s
  # A call may be silent for long. TCP notices a node that has gone, by a tcp-ut that default-server would drop.
  timeout client 24h
  timeout server 24h
  option tcpka
  srvtcpka-idle 5s
  srvtcpka-intvl 1s
  default-server ssl alpn h2 verify required ca-file "{{ env "TLS_DIR" }}/ca.pem" check port 9464 no-check-ssl inter 1s fall 2 rise 1

frontend fleet
  bind {{ env "NOMAD_ADDR_grpc" }} ssl crt "{{ env "TLS_DIR" }}/proxy.pem" alpn h2
  acl creates path /sandboxd.v1.RunService/CreateRun
  acl launches path /sandboxd.v1.McpService/StartMcpSession /sandboxd.v1.McpService/RelayMcp
  acl is_api path_beg /sandboxd.v1.

  # An id is a node's name, a hyphen and 16 characters. It is the first string of the first message, after gRPC's
  # five bytes and up to three tags with their lengths. That message may be larger than any buffer, so it is not parsed.
  http-request wait-for-body time 10s at-least 25 if is_api !creates !launches
  http-request set-var(txn.first) req.body,bytes(5,80),hex if is_api !creates !launches
  # A copy goes where its snapshot is, if that is named after its Run.
  http-request wait-for-body time 10s if creates
  http-request set-var(txn.key) req.body,ungrpc(11) if creates
  http-request set-var(txn.snapshot) req.body,ungrpc(13) if creates
  acl names_node var(txn.first) -m reg ^((0A|12)([89A-F].)*[0-7].){1,3}(2D|3.|6.|7.)+2D(3.|6.|7.){16}
  acl names_node var(txn.snapshot) -m reg ^[-0-9a-z]+-[0-9a-z]{16}
{{ range $nodes }}{{ $name := index .Tags 0 }}
  acl names_{{ $name }}_ var(txn.first) -m reg ^((0A|12)([89A-F].)*[0-7].){1,3}{{ printf "%X" $name }}2D(3.|6.|7.){16}
  acl names_{{ $name }}_ var(txn.snapshot) -m reg ^{{ $name }}-[0-9a-z]{16}
  use_backend node_{{ $name }} if names_{{ $name }}_ { nbsrv(node_{{ $name }}) gt 0 }
{{ end }}
  # Any other node would say that there is no such Run, which may not be true.
  use_backend node_is_down if names_node
  use_backend new_runs if creates || launches
  default_backend any_node
  http-after-response set-header content-type application/grpc if { res.hdr(grpc-status) -m found }

backend new_runs
  # Without a key, in turn.
  balance hash var(txn.key)
  hash-type consistent sdbm avalanche
  option redispatch 1
  option httpchk GET /ready
  http-check expect status 200
  http-request return status 200 hdr grpc-status 14 hdr grpc-message "no node takes new Runs" if { nbsrv eq 0 }
{{- range $nodes }}{{ $octets := split "." .Address }}
  # The id places it among the keys, so it must not change when other nodes come and go.
  server {{ index .Tags 0 }} {{ .Address }}:{{ .Port }} tcp-ut 8s weight 100 id {{ index $octets 2 | parseInt | multiply 256 | add (index $octets 3 | parseInt) | add 1 }}
{{- end }}

backend any_node
  # So that the pages of one listing come from one node.
  balance source
  hash-type consistent
  option redispatch 1
{{- range $nodes }}
  server {{ index .Tags 0 }} {{ .Address }}:{{ .Port }} tcp-ut 8s no-check track node_{{ index .Tags 0 }}/sandboxd
{{- end }}

backend node_is_down
  http-request return status 200 hdr grpc-status 14 hdr grpc-message "the node that this id names is down, or has left the fleet"
{{ range $nodes }}
backend node_{{ index .Tags 0 }}
  # One that drains still serves its Runs.
  option httpchk GET /ready
  http-check expect status 200,503
  server sandboxd {{ .Address }}:{{ .Port }} tcp-ut 8s
{{ end }}
