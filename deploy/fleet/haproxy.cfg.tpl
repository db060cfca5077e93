{{- /* The template from which Nomad renders the proxy's config. docs/fleet.md describes the routing. */ -}}
{{- /* Skip a node whose name is invalid or a duplicate, because it would make the whole config invalid. */ -}}
{{- $nodes := sprig_list }}{{ $names := sprig_list }}
{{- range nomadService "sandboxd" }}{{ $name := join " " .Tags }}
  {{- if and (regexMatch `^[a-z0-9][-a-z0-9]{0,39}$` $name) (regexMatch `^\d+(\.\d+){3}$` .Address) (not (sprig_has $name $names)) }}
    {{- $nodes = sprig_append $nodes . }}{{ $names = sprig_append $names $name }}
  {{- end }}
{{- end }}
{{- /* The home nodes, which store idempotency keys. Only the script key-homes changes this list; a node that joins or leaves does not. */ -}}
{{- /* A home that is marked `keys-only` was added later, and takes no group of networks and volumes from another. */ -}}
{{- $homes := sprig_dict }}{{ $group_homes := sprig_dict }}{{ $identities := sprig_dict }}{{ $all := $names }}
{{- if nomadVarExists "nomad/jobs/sandboxd-proxy" }}{{ with nomadVar "nomad/jobs/sandboxd-proxy" }}
  {{- range .Tuples }}{{ $words := split " " .V }}{{ $all = sprig_append $all .K }}
    {{- $homes = sprig_set $homes .K (sprig_first $words) }}{{ $identities = sprig_set $identities .K (sprig_last $words) }}
    {{- if not (sprig_has "keys-only" $words) }}{{ $group_homes = sprig_set $group_homes .K (sprig_first $words) }}{{ end }}
  {{- end }}
{{- end }}{{ end }}
{{- /* A home is in both lists while Nomad still has its registration from before it was reinstalled. */ -}}
{{- $intact := sprig_list }}{{ $reinstalled := sprig_list }}
{{- range nomadService "sandboxd-identity" }}{{ $identity := join " " .Tags }}{{ $name := split "/" $identity | sprig_first }}
  {{- if and (sprig_has $name $names) (sprig_hasKey $homes $name) }}
    {{- if eq $identity (printf "%s/%s" $name (sprig_get $identities $name)) }}{{ $intact = sprig_append $intact $name }}
    {{- else }}{{ $reinstalled = sprig_append $reinstalled $name }}{{ end }}
  {{- end }}
{{- end -}}
global
  user nobody
  # This exceeds the sum of the frontends' limits, so that the internal connections to `to_home` can never
  # keep a client from connecting.
  maxconn 9216
  # The buffer must hold a whole CreateRun request, or its idempotency key cannot be read.
  tune.bufsize 131072
  tune.h2.max-concurrent-streams 1024

defaults
  mode http
  timeout connect 1s
  timeout check 5s
  timeout http-request 10s
  # The timeouts are long because a call may have no output for a long time. TCP detects a dead node instead,
  # through `tcp-ut`. That option is set on each server because `default-server` would ignore it.
  timeout client 24h
  timeout server 24h
  option tcpka
  srvtcpka-idle 5s
  srvtcpka-intvl 1s
  # Use a new connection for each request, because in HAProxy a slow reader stalls every request on its
  # connection.
  default-server max-reuse 0 ssl alpn h2 verify required ca-file "{{ env "TLS_DIR" }}/ca.pem" check port 9464 no-check-ssl inter 1s fall 2 rise 1

frontend fleet
  bind {{ env "NOMAD_ADDR_grpc" }} ssl crt "{{ env "TLS_DIR" }}/proxy.pem" alpn h2
  maxconn 4096
  # Detect a client whose machine has vanished, which would otherwise keep its hold on a Run for hours.
  clitcpka-idle 20s
  clitcpka-intvl 5s
  clitcpka-cnt 4
  stick-table type ipv6 size 100k expire 1m store conn_cur
  # One IPv6 host usually has a whole /64, so that counts as one address.
  tcp-request connection track-sc0 src,ipmask(32,64)
  tcp-request connection reject if { sc0_conn_cur gt 1024 }
  acl creates path /sandboxd.v1.RunService/CreateRun
  acl launches path /sandboxd.v1.McpService/StartMcpSession /sandboxd.v1.McpService/RelayMcp
  acl forwards path /sandboxd.v1.PortService/Forward
  acl audits path /sandboxd.v1.AuditService/ReadAudit
  acl is_api path_beg /sandboxd.v1.
  acl calls_tool path /sandboxd.v1.McpService/CallTool
  acl deletes_snapshot path /sandboxd.v1.SnapshotService/DeleteSnapshot
  acl changes_one_node path /sandboxd.v1.ImageService/DeleteImage /sandboxd.v1.ImageService/PruneImages
  acl changes_one_node path /sandboxd.v1.HostService/SetDraining /sandboxd.v1.HostService/ReloadConfig
  acl changes_one_node path /sandboxd.v1.ImageService/PullImage /sandboxd.v1.ImageService/ImportImage
  acl changes_one_node path /sandboxd.v1.ImageService/BuildImage
  acl changes_one_node path /sandboxd.v1.McpService/InstallMcpServer /sandboxd.v1.McpService/PinMcpServer
  acl changes_one_node path /sandboxd.v1.McpService/UnpinMcpServer /sandboxd.v1.McpService/PurgeMcpServer
  acl changes_one_node path /sandboxd.v1.McpService/LoginMcpServer /sandboxd.v1.McpService/LogoutMcpServer
  acl reads_one_node path /sandboxd.v1.RunService/ListRuns /sandboxd.v1.SnapshotService/ListSnapshots
  acl reads_one_node path /sandboxd.v1.ApprovalService/ListApprovals /sandboxd.v1.ApprovalService/WatchApprovals
  acl reads_one_node path /sandboxd.v1.ImageService/ListImages /sandboxd.v1.AuditService/VerifyAudit
  acl reads_one_node path /sandboxd.v1.ImageService/ExportImage
  acl names_mcp_home req.hdr(sandboxd-mcp-home) -m len 1:

  # An id is a node's name, a hyphen and 16 characters. It is the first string of the first message, after
  # gRPC's five-byte header and up to three tags with their lengths. That message may be larger than any
  # buffer, so its first bytes are matched as hex instead of being parsed.
  http-request wait-for-body time 10s at-least 85 if is_api !creates !audits !launches !forwards
  http-request wait-for-body time 10s at-least 27 if forwards
  http-request set-var(txn.first) req.body,bytes(5,80),hex if is_api !creates !audits !launches
  # In CreateRun and ReadAudit, the id is in a later field. A snapshot's name counts as an id if it starts
  # with its Run's id and a dot.
  http-request wait-for-body time 10s if creates || audits
  http-request set-var(txn.key) req.body,ungrpc(11) if creates
  http-request set-var(txn.later) req.body,ungrpc(13) if creates
  http-request set-var(txn.later) req.body,ungrpc(3) if audits
  # A client that resumes an MCP session names it in a header, because the proxy does not wait for a stream.
  http-request set-var(txn.later) req.hdr(sandboxd-mcp-session) if launches

  # Runs that share a network or a volume must be on one node. The part of its name before the first dot is its
  # group, which chooses that node and takes precedence over a key. A group that is an id names its node, and
  # any other group has a home. Only the first name is read here, so the node refuses a request that has a name
  # outside the group in the header. No name is in the group `?`.
  acl has_group var(txn.group) -m found
  acl group_is_id var(txn.group) -m reg '^[-0-9a-z]+-[0-9a-z]{16}$'
  acl snapshot_has_id var(txn.later) -m reg '^[-0-9a-z]+-[0-9a-z]{16}($|[.])'
  http-request set-var(txn.group) req.body,ungrpc(27.1),field(1,.) if creates
  http-request set-var(txn.group) req.body,ungrpc(23.1),field(1,.) if creates
  http-request unset-var(txn.group) if !{ var(txn.group) -m reg '^[-\w]{1,63}\z' } || snapshot_has_id !group_is_id
  http-request set-header sandboxd-group ? if creates
  http-request set-header sandboxd-group %[var(txn.group)] if has_group
  http-request set-var(txn.later) var(txn.group) if has_group

  acl names_node var(txn.first) -m reg '^((0A|12)([89A-F].)*[0-7].){1,3}(2D|3.|6.|7.)+2D(3.|6.|7.){16}($|[01].|2[^D]|3[02])'
  acl names_node var(txn.later) -m reg '^[-0-9a-z]+-[0-9a-z]{16}($|[.])'

  # An automatic key is one that the SDK generates for a single request, so no later request depends on its
  # node.
  http-request set-var(txn.key_ttl) req.body,ungrpc(14) if creates
  http-request set-var(txn.automatic) bool(1) if { var(txn.key) -m reg '^sdk-[0-9a-f]{32}$' } { var(txn.key_ttl) -m found }
  acl has_automatic_key var(txn.automatic) -m found
  # A key that the caller chose has one home node. All the keys of an MCP server's tool calls share one home,
  # which is chosen by the server's name.
  http-request set-var(txn.home) var(txn.key) if creates !has_automatic_key !names_node { var(txn.key) -m len 1: }
  http-request set-var(txn.home) req.hdr(sandboxd-mcp-home) if names_mcp_home launches || names_mcp_home calls_tool
  http-request set-var(txn.home) var(txn.group) if has_group !group_is_id
  acl has_home var(txn.home) -m found
  # The proxy cannot see a key in a stream or in a large message. This header makes the node refuse any such
  # key, unless the key is automatic.
  http-request set-header sandboxd-away-from-home 1 if creates !has_home !names_node || launches !has_home || calls_tool !has_home

  # Each request to a home takes a connection to `to_home`, so one address may have only a part of them.
  http-request track-sc1 src,ipmask(32,64) table key_homes if has_home

  # Any node may have a snapshot of a given name, or a part of a list. For such a request, the client asks
  # each node that the `sandboxd-nodes` header lists.
  http-request set-var(txn.node) req.hdr(sandboxd-node) if deletes_snapshot || reads_one_node || audits
  http-request set-var(txn.nodes) 'str({{ sprig_uniq $all | sprig_join "/" }})' if deletes_snapshot || reads_one_node || audits
  http-after-response set-header sandboxd-nodes %[var(txn.nodes)] if { var(txn.nodes) -m found }

  use_backend no_homes if has_home { nbsrv(key_homes) eq 0 }
  use_backend too_many_keys if has_home { sc1_conn_cur gt 1024 }
  use_backend group_homes if has_home has_group
  use_backend key_homes if has_home
{{- range $names }}
  use_backend node_{{ . }} if { var(txn.node) -m str {{ . }} } { nbsrv(node_{{ . }}) gt 0 }
{{- end }}
  use_backend asked_node_is_down if { var(txn.node) -m found }
  use_backend needs_a_node if changes_one_node || deletes_snapshot !names_node
  use_backend would_be_partial if reads_one_node || audits !names_node
{{ range $name := $names }}{{ $id := printf "%X2D(3.|6.|7.){16}" $name }}
  acl names_{{ $name }}_ var(txn.first) -m reg '^((0A|12)([89A-F].)*[0-7].){0,2}(0A|12){{ len $name | add 17 | printf "%02X" }}{{ $id }}'
  acl names_{{ $name }}_ var(txn.first) -m reg '^0A([89A-F].)*[0-7].{{ $id }}2E'
  acl names_{{ $name }}_ var(txn.later) -m reg '^{{ $name }}-[0-9a-z]{16}($|[.])'
  use_backend node_{{ $name }} if names_{{ $name }}_ { nbsrv(node_{{ $name }}) gt 0 }
{{ end }}
  # The id names a node that is not available. Another node would answer that the Run does not exist, which
  # may be false.
  use_backend node_is_down if names_node
  use_backend no_node if creates { nbsrv(by_key) eq 0 } || launches { nbsrv(by_key) eq 0 }
  use_backend by_key if { var(txn.key) -m found }
  use_backend in_turn if creates || launches
  default_backend any_node
  http-after-response set-header content-type application/grpc if { res.hdr(grpc-status) -m found }

# Picks the home of a key. These servers have no health check, so a key picks the same home even if that node
# is down.
backend key_homes
  balance hash var(txn.home)
  hash-type consistent sdbm avalanche
  http-send-name-header sandboxd-home
  stick-table type ipv6 size 100k expire 1m store conn_cur
{{- range $name, $id := $homes }}
  server {{ $name }} abns@sandboxd-key-homes no-ssl no-check proto h2 weight 100 id {{ $id }}
{{- end }}

# Picks the home of a group of networks and volumes, in the same way.
backend group_homes
  balance hash var(txn.home)
  hash-type consistent sdbm avalanche
  http-send-name-header sandboxd-home
{{- range $name, $id := $group_homes }}
  server {{ $name }} abns@sandboxd-key-homes no-ssl no-check proto h2 weight 100 id {{ $id }}
{{- end }}

# Receives the requests from `key_homes` and `group_homes`. It sends each to its home if that node is up and
# still has its keys, even while the node drains, and never to another node.
frontend to_home
  bind abns@sandboxd-key-homes proto h2
  maxconn 4096
  http-request set-var(txn.subject) str(key)
  http-request set-var(txn.subject) 'str(network or volume)' if { req.hdr(sandboxd-group) -m reg '^[^?]' }
  # This config may be out of date, so the node also checks that it still has the same state directory.
{{- range $name, $identity := $identities }}
  http-request set-header sandboxd-state-id {{ split "/" $identity | sprig_last }} if { req.hdr(sandboxd-home) -m str {{ $name }} }
{{- end }}
{{- range sprig_uniq $reinstalled | sprig_sortAlpha }}
  use_backend home_was_reinstalled if { req.hdr(sandboxd-home) -m str {{ . }} }
{{- end }}
{{- range sprig_uniq $intact | sprig_sortAlpha }}
  use_backend node_{{ . }} if { req.hdr(sandboxd-home) -m str {{ . }} } { nbsrv(node_{{ . }}) gt 0 }
{{- end }}
  default_backend home_is_down
  http-after-response set-header content-type application/grpc if { res.hdr(grpc-status) -m found }

# Routes requests with automatic keys. There is no redispatch, so that a key stays with a node that is only
# restarting.
backend by_key
  balance hash var(txn.key)
  hash-type consistent sdbm avalanche
  option httpchk GET /ready
  http-check expect status 200
{{- range $nodes }}{{ $octets := split "." .Address }}
  # The id is the server's slot in the hash. It is derived from the address, so that it stays the same when
  # other nodes join or leave.
  server {{ index .Tags 0 }} {{ .Address }}:{{ .Port }} tcp-ut 8s weight 100 id {{ index $octets 2 | parseInt | multiply 256 | add (index $octets 3 | parseInt) | add 1 }}
{{- end }}

backend in_turn
  balance roundrobin
  option redispatch 1
{{- range $nodes }}
  server {{ index .Tags 0 }} {{ .Address }}:{{ .Port }} tcp-ut 8s no-check track by_key/{{ index .Tags 0 }}
{{- end }}

# Requests to a hung daemon are ended here, as in each node's own backend. They are not ended in `by_key` and
# `in_turn`, because the servers of those backends also go down when their node drains.
backend any_node
  # Balance by the client's address, so that all pages of one listing come from the same node.
  balance source
  hash-type consistent
  option redispatch 1
{{- range $nodes }}
  server {{ index .Tags 0 }} {{ .Address }}:{{ .Port }} tcp-ut 8s no-check track node_{{ index .Tags 0 }}/sandboxd on-marked-down shutdown-sessions
{{- end }}

backend no_node
  http-request return status 200 hdr grpc-status 14 hdr grpc-message "no node takes new Runs"

backend node_is_down
  http-request return status 200 hdr grpc-status 14 hdr grpc-message "the node that this id names is down, or has left the fleet"

backend asked_node_is_down
  http-request return status 200 hdr grpc-status 14 hdr grpc-message "this request needs an answer from every node, and node %[var(txn.node)] is down"

backend too_many_keys
  http-request return status 200 hdr grpc-status 14 hdr grpc-message "this address has too many open requests with keys of its own, networks or volumes"

backend home_was_reinstalled
  http-request return status 200 hdr grpc-status 14 hdr grpc-message "the home of this %[var(txn.subject)] is node %[req.hdr(sandboxd-home)], which has been reinstalled and may have lost its keys; to give them up, the operator can run: key-homes forget %[req.hdr(sandboxd-home)] %[req.hdr(sandboxd-home)]"

backend home_is_down
  http-request return status 200 hdr grpc-status 14 hdr grpc-message "the home of this %[var(txn.subject)] is node %[req.hdr(sandboxd-home)], which is down; if it is gone for good, the operator can run: key-homes forget %[req.hdr(sandboxd-home)]"

backend no_homes
  http-request return status 200 hdr grpc-status 14 hdr grpc-message "this fleet has no homes for keys yet; the operator must run: key-homes init"

backend needs_a_node
  http-request return status 200 hdr grpc-status 9 hdr grpc-message "this request would change only one node of the fleet; send it to the address of each node"

backend would_be_partial
  http-request return status 200 hdr grpc-status 9 hdr grpc-message "the answer would cover only one node of the fleet; send this request to the address of each node"
{{ range $nodes }}
backend node_{{ index .Tags 0 }}
  # A draining node answers 503, but still serves its existing Runs.
  option httpchk GET /ready
  http-check expect status 200,503
  # The kernel keeps the connections of a hung daemon open, so only the health check can end its requests.
  server sandboxd {{ .Address }}:{{ .Port }} tcp-ut 8s on-marked-down shutdown-sessions
{{ end }}
