# Prometheus alert rules for rdma-nbd. Add this file to rule_files.
groups:
  - name: rdma-nbd
    rules:
      - alert: RdmaNbdServerUnhealthy
        expr: rdma_nbd_server_healthy == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "The server on {{ $labels.instance }} is unhealthy"
          description: "'rdma-nbd-server status' there gives the reason."
      - alert: RdmaNbdExportUnhealthy
        expr: rdma_nbd_server_export_healthy == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Export {{ $labels.export }} on {{ $labels.instance }} is failed, slow or would not survive a restart"
          description: "'rdma-nbd-server status' there gives the reason."
      - alert: RdmaNbdServerGone
        expr: count by (instance) (max_over_time(rdma_nbd_server_healthy[1h]))
          unless count by (instance) (rdma_nbd_server_healthy)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No server runs on {{ $labels.instance }}, where one ran within the last hour"
          description: "See 'journalctl -u rdma-nbd-server' there."
      - alert: RdmaNbdClientUnhealthy
        expr: rdma_nbd_client_healthy == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "A client on {{ $labels.instance }} is dead or failed, or has lost a path"
          description: "'rdma-nbd-client status' there gives the reason."
      - alert: RdmaNbdClientReconnecting
        expr: rdma_nbd_client_state_since_seconds{state="reconnecting"}
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "I/O of a client on {{ $labels.instance }} is waiting for its server"
          description: "It fails at the reconnect time-out. 'rdma-nbd-client set --reconnect-timeout' extends that."
      - alert: RdmaNbdDiskErrors
        expr: increase(rdma_nbd_server_errors_total[10m]) > 0
        for: 0m
        labels:
          severity: warning
        annotations:
          summary: "Requests to export {{ $labels.export }} on {{ $labels.instance }} have failed"
          description: "The server's log gives the cause."
      - alert: RdmaNbdSpaceLow
        expr: rdma_nbd_server_free_bytes < rdma_nbd_server_size_bytes - rdma_nbd_server_allocated_bytes
          and rdma_nbd_server_free_bytes < 0.1 * rdma_nbd_server_size_bytes
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The file system under export {{ $labels.export }} on {{ $labels.instance }} is filling up"
          description: "The image is sparse, and writes to its holes will fail with ENOSPC. Free some space."
      - alert: RdmaNbdMetricsStale
        expr: time() - node_textfile_mtime_seconds{file=~".*rdma-nbd-(server|client).prom"} > 300
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: "The rdma-nbd metrics of {{ $labels.instance }} are out of date"
          description: "See 'systemctl status rdma-nbd-metrics.timer rdma-nbd-metrics.service' there."
