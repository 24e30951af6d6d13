# For servers that are scraped as the job `tensorops`.
groups:
  - name: tensorops
    rules:
      - alert: TensoropsNoServerReady
        expr: absent(tensorops_ready{job="tensorops"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server is ready.

      - alert: TensoropsServerNotReady
        expr: up{job="tensorops"} == 0 or tensorops_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is down, or still loading its maps."

      # A caller's mistake, such as an absent key, is not counted; nor are health checks. A call
      # that finds its map gone is, but not a change that was refused to protect a pipeline.
      - alert: TensoropsCallsFailing
        expr: |
          sum by (job) (rate(tensorops_calls_total{
              status=~"UNAVAILABLE|DEADLINE_EXCEEDED|INTERNAL|DATA_LOSS|UNKNOWN", method!~"Check|Watch"}[5m])
            or rate(tensorops_calls_total{status="FAILED_PRECONDITION",
              method!~"DeleteMap|SwapMaps|ImportMap|PublishPipeline|ActivatePipeline|RollbackPipeline|DeletePipeline|PrunePipeline|Restore"}[5m]))
            / sum by (job) (rate(tensorops_calls_total{method!~"Check|Watch"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls fail."

      - alert: TensoropsOverloaded
        expr: sum by (job, instance) (rate(tensorops_failures_total{reason="OVERLOADED"}[2m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing calls for lack of capacity."

      - alert: TensoropsStoreUnavailable
        expr: sum by (job, instance) (rate(tensorops_failures_total{reason="STORE_UNAVAILABLE"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use its disk or its Redis."

      # Health stays SERVING meanwhile, because reads go on.
      - alert: TensoropsDiskStalled
        expr: tensorops_disk_wait_seconds > 10
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The disk of {{ $labels.instance }} does not answer, and writes wait for it."

      - alert: TensoropsDiskTooSmall
        expr: tensorops_disk_used_bytes + tensorops_disk_free_bytes < tensorops_disk_needed_bytes
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The disk of {{ $labels.instance }} is too small for its maps."

      - alert: TensoropsClientsCrowded
        expr: rate(tensorops_refused_connections_total[2m]) + rate(tensorops_displaced_calls_total[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps refusing connections or displacing slow calls."

      # One refused import matters. The series begins at 1, which increase() does not see.
      - alert: TensoropsStoreFull
        expr: |
          sum by (job, instance) (
            increase(tensorops_failures_total{reason="STORE_FULL"}[15m]) > 0
            or (tensorops_failures_total{reason="STORE_FULL"}
              unless last_over_time(tensorops_failures_total[1h] offset 15m)))
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused a write for lack of capacity."

      # A replacement is built beside the map that it replaces.
      - alert: TensoropsNoRoomToReplace
        expr: |
          tensorops_store_limit_bytes - (tensorops_store_bytes > 0)
            < on (job, instance) max by (job, instance) (tensorops_map_bytes)
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no capacity to replace its largest map."

      - alert: TensoropsSlowCalls
        expr: |
          histogram_quantile(0.99, sum by (job, method, le) (rate(tensorops_call_seconds_bucket{
            method=~"BatchLookup|TensorMapLookup|Bucketize|RunPipeline|ModelInfer"}[5m]))) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The p99 of {{ $labels.method }} is over 50 ms."

      # A table that was loaded short, or with other ids, fails no call that has a default. The
      # versions of a published table, such as rank.3.items, count as one map, rank.items.
      - record: map:tensorops_map_misses:ratio_rate5m
        expr: |
          sum by (job, map) (label_replace(label_replace(
              rate(tensorops_map_misses_total[5m]),
              "stored_as", "$1", "map", "(.+)"), "map", "$1.$2", "map", "(.+?)[.][0-9]+[.](.+)"))
            / (sum by (job, map) (label_replace(label_replace(
              rate(tensorops_map_misses_total[5m]) + rate(tensorops_map_hits_total[5m]),
              "stored_as", "$1", "map", "(.+)"), "map", "$1.$2", "map", "(.+?)[.][0-9]+[.](.+)")) > 0)

      - alert: TensoropsMissesJumped
        expr: |
          map:tensorops_map_misses:ratio_rate5m
            - avg_over_time(map:tensorops_map_misses:ratio_rate5m[6h] offset 30m) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Lookups in {{ $labels.map }} miss far more keys than they did."

      - alert: TensoropsPipelineReloadFailed
        expr: tensorops_pipeline_reload_ok == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refused its pipeline files, and would not start with them."

      # Health stays SERVING meanwhile, because all else works.
      - alert: TensoropsPipelineNotReady
        expr: tensorops_pipeline_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Pipeline {{ $labels.pipeline }} lacks its maps on {{ $labels.instance }}."

      - alert: TensoropsPipelineFileSkipped
        expr: tensorops_pipeline_skipped == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} skips its file for {{ $labels.pipeline }}, which is published."

      - alert: TensoropsMirrorsBehind
        expr: tensorops_mirror_lag_seconds > 5
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The mirrors of {{ $labels.instance }} do not keep up with Redis."

      # A pipeline that also reads a map which is not mirrored does so by the operator's choice.
      - alert: TensoropsMirrorsFallingBack
        expr: rate(tensorops_mirror_fallbacks_total{cause!="unmirrored"}[2m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} reads mirrored maps from Redis: {{ $labels.cause }}."

      # One failover can drop every mirror once.
      - alert: TensoropsMirrorsReloading
        expr: |
          increase(tensorops_mirror_reloads_total[30m])
            > 3 * sum without (state) (tensorops_mirror_maps)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps loading its mirrors again."

      - alert: TensoropsGpuSetAside
        expr: tensorops_device_usable == 0 and max_over_time(tensorops_device_usable[1d]) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has stopped using its GPU."
