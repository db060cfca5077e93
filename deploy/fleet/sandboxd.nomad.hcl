# The Nomad job that runs one sandboxd on each node of the class "sandboxd". See docs/fleet.md.

variable "issuer" {
  description = "The issuer of the callers' tokens"
  type        = string
}

variable "tls_dir" {
  description = "The folder on each node with server.pem, server.key and jwks.json"
  default     = "/etc/sandboxd/tls"
}

variable "command" {
  description = "The daemon's command line. Its cgroup root must be outside the task, or Runs would end with the task"
  type        = list(string)
  default     = ["/usr/bin/sandboxd", "serve", "--cgroup-root=/system.slice/sandboxd-runs.service"]
}

variable "config" {
  description = "Text to add to the config file, such as profiles and limits"
  default     = ""
}

job "sandboxd" {
  type = "system"

  constraint {
    attribute = "${node.class}"
    value     = "sandboxd"
  }

  group "sandboxd" {
    network {
      port "grpc" { static = 7443 }
      port "monitoring" { static = 9464 }
    }

    restart {
      delay = "1s"
      mode  = "delay"
    }

    service {
      name     = "sandboxd"
      provider = "nomad"
      port     = "grpc"
      tags     = ["${node.unique.name}"]
    }

    task "sandboxd" {
      driver = "raw_exec"

      config {
        command = var.command[0]
        args    = concat(slice(var.command, 1, length(var.command)), ["--config=${NOMAD_TASK_DIR}/sandboxd.toml"])
      }

      template {
        destination   = "local/sandboxd.toml"
        change_mode   = "signal"
        change_signal = "SIGHUP"
        data          = <<-TOML
          node = "{{ env "node.unique.name" }}"
          ${var.config}

          [monitoring]
          metrics = "{{ env "NOMAD_ADDR_monitoring" }}"

          [remote]
          listen = "{{ env "NOMAD_ADDR_grpc" }}"
          certificate = "${var.tls_dir}/server.pem"
          key = "${var.tls_dir}/server.key"
          tokens = { issuer = "${var.issuer}", audience = "sandboxd", jwks = "${var.tls_dir}/jwks.json" }
        TOML
      }

      # These resources are for the daemon only. Nomad does not account for its Runs, so put no other job on
      # these nodes.
      resources {
        cpu    = 500
        memory = 2048
      }
    }
  }
}
