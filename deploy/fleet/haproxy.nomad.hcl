# The fleet's address, on each node of the class "proxy". Run it from this folder.

variable "tls_dir" {
  description = "On each such node: proxy.pem, which holds its key too, and ca.pem, which the nodes' certificates lead to"
  default     = "/etc/sandboxd/tls"
}

variable "haproxy" {
  default = "/usr/sbin/haproxy"
}

job "sandboxd-proxy" {
  type = "system"

  constraint {
    attribute = "${node.class}"
    value     = "proxy"
  }

  group "haproxy" {
    network {
      port "grpc" { static = 7443 }
    }

    task "haproxy" {
      driver = "raw_exec"

      config {
        command = var.haproxy
        args    = ["-W", "-db", "-f", "${NOMAD_TASK_DIR}/haproxy.cfg"]
      }

      env {
        TLS_DIR = var.tls_dir
      }

      template {
        destination = "local/haproxy.cfg"
        data        = file("haproxy.cfg.tpl")
        # A new process takes over, and the old one finishes its streams.
        change_mode   = "signal"
        change_signal = "SIGUSR2"
        splay         = "0s"
      }

      resources {
        cpu    = 500
        memory = 2048
      }
    }
  }
}
