# For `promtool test rules`. Each alert has a case that fires it, and a near one that must not.
rule_files: [../../deploy/prometheus/alerts.yml]

tests:
  - name: one server goes, and then the other
    interval: 1m
    input_series:
      - {series: 'up{job="tensorops", instance="a"}', values: 1x4 0x40}
      - {series: 'tensorops_ready{job="tensorops", instance="a"}', values: 1x4 stale}
      - {series: 'up{job="tensorops", instance="b"}', values: 1x45}
      - {series: 'tensorops_ready{job="tensorops", instance="b"}', values: 1x24 0x20}
      - {series: 'up{job="other", instance="c"}', values: 0x45}
    alert_rule_test:
      - {eval_time: 19m, alertname: TensoropsServerNotReady}
      - {eval_time: 26m, alertname: TensoropsNoServerReady}
      - eval_time: 27m
        alertname: TensoropsNoServerReady
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No server is ready.}
      - eval_time: 41m
        alertname: TensoropsServerNotReady
        exp_alerts:
          - exp_labels: {severity: warning, job: tensorops, instance: a}
            exp_annotations: {summary: "a is down, or still loading its maps."}
          - exp_labels: {severity: warning, job: tensorops, instance: b}
            exp_annotations: {summary: "b is down, or still loading its maps."}

  - name: callers' mistakes are not failures, and probes do not dilute those that are
    interval: 1m
    input_series:
      - {series: 'tensorops_calls_total{job="tensorops", method="BatchLookup", status="OK"}', values: 0+50x40}
      - {series: 'tensorops_calls_total{job="tensorops", method="BatchLookup", status="NOT_FOUND"}', values: 0+45x40}
      - {series: 'tensorops_calls_total{job="tensorops", method="BatchLookup", status="UNAVAILABLE"}', values: 0x19 0+5x20}
      - {series: 'tensorops_calls_total{job="tensorops", method="Check", status="OK"}', values: 0+9000x40}
      - {series: 'tensorops_calls_total{job="tensorops", method="Watch", status="UNAVAILABLE"}', values: 0+9x40}
    alert_rule_test:
      - {eval_time: 19m, alertname: TensoropsCallsFailing}
      - eval_time: 35m
        alertname: TensoropsCallsFailing
        exp_alerts:
          - exp_labels: {severity: critical, job: tensorops}
            exp_annotations: {summary: 5% of calls fail.}

  - name: a map that is gone fails calls, and a refused deletion does not
    interval: 1m
    input_series:
      - {series: 'tensorops_calls_total{job="tensorops", method="RunPipeline", status="OK"}', values: 0+50x40}
      - {series: 'tensorops_calls_total{job="tensorops", method="DeleteMap", status="FAILED_PRECONDITION"}', values: 0+30x40}
      - {series: 'tensorops_calls_total{job="tensorops", method="RunPipeline", status="FAILED_PRECONDITION"}', values: 0x19 0+20x20}
    alert_rule_test:
      - {eval_time: 19m, alertname: TensoropsCallsFailing}
      - eval_time: 35m
        alertname: TensoropsCallsFailing
        exp_alerts:
          - exp_labels: {severity: critical, job: tensorops}
            exp_annotations: {summary: 20% of calls fail.}

  - name: a file without its maps, one that soon has them back, and one whose name is published
    interval: 1m
    input_series:
      - {series: 'tensorops_pipeline_ready{instance="a", pipeline="broken"}', values: 1x3 0x10}
      - {series: 'tensorops_pipeline_ready{instance="a", pipeline="mended"}', values: 1x4 0 0 1x7}
      - {series: 'tensorops_pipeline_skipped{instance="a", pipeline="broken"}', values: 0x14}
      - {series: 'tensorops_pipeline_skipped{instance="a", pipeline="rank"}', values: 1x14}
    alert_rule_test:
      - eval_time: 6m
        alertname: TensoropsPipelineNotReady
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, pipeline: broken}
            exp_annotations: {summary: Pipeline broken lacks its maps on a.}
      - eval_time: 6m
        alertname: TensoropsPipelineFileSkipped
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, pipeline: rank}
            exp_annotations: {summary: "a skips its file for rank, which is published."}

  - name: a new version's table is compared with the old one's
    interval: 1m
    input_series:
      - {series: 'tensorops_map_hits_total{job="tensorops", map="rank.1.items"}', values: 0+100x90 9000x30}
      - {series: 'tensorops_map_misses_total{job="tensorops", map="rank.1.items"}', values: 0x120}
      - {series: 'tensorops_map_hits_total{job="tensorops", map="rank.2.items"}', values: _x90 0+50x30}
      - {series: 'tensorops_map_misses_total{job="tensorops", map="rank.2.items"}', values: _x90 0+50x30}
    alert_rule_test:
      - {eval_time: 89m, alertname: TensoropsMissesJumped}
      - eval_time: 110m
        alertname: TensoropsMissesJumped
        exp_alerts:
          - exp_labels: {severity: warning, job: tensorops, map: rank.items}
            exp_annotations: {summary: Lookups in rank.items miss far more keys than they did.}

  - name: a burst of refusals passes, and a run of them does not
    interval: 30s
    input_series:
      - {series: 'tensorops_failures_total{instance="a", reason="OVERLOADED"}', values: 0+3x40}
      - {series: 'tensorops_failures_total{instance="b", reason="OVERLOADED"}', values: 0x10 500x30}
      - {series: 'tensorops_failures_total{instance="b", reason="STORE_UNAVAILABLE"}', values: 0+3x40}
      - {series: 'tensorops_failures_total{instance="a", reason="STORE_UNAVAILABLE"}', values: 0x20 500x20}
    alert_rule_test:
      - eval_time: 12m
        alertname: TensoropsOverloaded
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a keeps refusing calls for lack of capacity.}
      - eval_time: 12m
        alertname: TensoropsStoreUnavailable
        exp_alerts:
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: b cannot use its disk or its Redis.}

  - name: the first refused write is seen, as is the second
    interval: 1m
    input_series:
      - {series: 'tensorops_failures_total{instance="a", reason="STORE_FULL"}', values: _x10 1x39 2x10}
    alert_rule_test:
      - eval_time: 12m
        alertname: TensoropsStoreFull
        exp_alerts: &full
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a refused a write for lack of capacity.}
      - {eval_time: 40m, alertname: TensoropsStoreFull}
      - {eval_time: 52m, alertname: TensoropsStoreFull, exp_alerts: *full}

  - name: room depends on the largest map, where the server holds the maps
    interval: 1m
    input_series:
      - {series: 'tensorops_store_limit_bytes{instance="one"}', values: 100x70}
      - {series: 'tensorops_store_bytes{instance="one"}', values: 60x70}
      - {series: 'tensorops_map_bytes{instance="one", map="x"}', values: 60x70}
      - {series: 'tensorops_store_limit_bytes{instance="two"}', values: 100x70}
      - {series: 'tensorops_store_bytes{instance="two"}', values: 60x70}
      - {series: 'tensorops_map_bytes{instance="two", map="x"}', values: 30x70}
      - {series: 'tensorops_map_bytes{instance="two", map="y"}', values: 30x70}
      - {series: 'tensorops_store_limit_bytes{instance="on-redis"}', values: 100x70}
      - {series: 'tensorops_store_bytes{instance="on-redis"}', values: 0x70}
      - {series: 'tensorops_map_bytes{instance="on-redis", map="x"}', values: 900x70}
    alert_rule_test:
      - eval_time: 65m
        alertname: TensoropsNoRoomToReplace
        exp_alerts:
          - exp_labels: {severity: warning, instance: one}
            exp_annotations: {summary: one has no capacity to replace its largest map.}

  - name: slow lookups count, and slow imports do not
    interval: 1m
    input_series:
      - {series: 'tensorops_call_seconds_bucket{method="BatchLookup", le="0.05"}', values: 0+980x20}
      - {series: 'tensorops_call_seconds_bucket{method="BatchLookup", le="0.1"}', values: 0+1000x20}
      - {series: 'tensorops_call_seconds_bucket{method="BatchLookup", le="+Inf"}', values: 0+1000x20}
      - {series: 'tensorops_call_seconds_bucket{method="Bucketize", le="0.05"}', values: 0+995x20}
      - {series: 'tensorops_call_seconds_bucket{method="Bucketize", le="0.1"}', values: 0+1000x20}
      - {series: 'tensorops_call_seconds_bucket{method="Bucketize", le="+Inf"}', values: 0+1000x20}
      - {series: 'tensorops_call_seconds_bucket{method="ImportMap", le="60"}', values: 0+1x20}
      - {series: 'tensorops_call_seconds_bucket{method="ImportMap", le="+Inf"}', values: 0+1x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: TensoropsSlowCalls
        exp_alerts:
          - exp_labels: {severity: warning, method: BatchLookup}
            exp_annotations: {summary: The p99 of BatchLookup is over 50 ms.}

  - name: a rise in misses counts, also after an idle spell, and a steady share does not
    interval: 1m
    input_series:
      - {series: 'tensorops_map_hits_total{map="broken"}', values: 0x9 0+100x49 5000+50x30}
      - {series: 'tensorops_map_misses_total{map="broken"}', values: 0x59 0+50x30}
      - {series: 'tensorops_map_hits_total{map="sparse"}', values: 0+10x90}
      - {series: 'tensorops_map_misses_total{map="sparse"}', values: 0+90x90}
    alert_rule_test:
      - eval_time: 80m
        alertname: TensoropsMissesJumped
        exp_alerts:
          - exp_labels: {severity: warning, map: broken}
            exp_annotations: {summary: Lookups in broken miss far more keys than they did.}

  - name: a refused reload counts until a good one
    interval: 1m
    input_series:
      - {series: 'tensorops_pipeline_reload_ok{instance="a"}', values: 1 0x9 1x5}
    alert_rule_test:
      - eval_time: 8m
        alertname: TensoropsPipelineReloadFailed
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a refused its pipeline files, and would not start with them."}
      - {eval_time: 12m, alertname: TensoropsPipelineReloadFailed}

  - name: losing a GPU counts, and never having had one does not
    interval: 1m
    input_series:
      - {series: 'tensorops_device_usable{instance="lost"}', values: 1x4 0x10}
      - {series: 'tensorops_device_usable{instance="kept"}', values: 1x15}
      - {series: 'tensorops_device_usable{instance="none"}', values: 0x15}
    alert_rule_test:
      - eval_time: 12m
        alertname: TensoropsGpuSetAside
        exp_alerts:
          - exp_labels: {severity: warning, instance: lost}
            exp_annotations: {summary: lost has stopped using its GPU.}

  - name: a disk that stalls, one that is only slow, and one that is too small
    interval: 1m
    input_series:
      - {series: 'tensorops_disk_wait_seconds{instance="stalled"}', values: 0 30+60x4 0x5}
      - {series: 'tensorops_disk_wait_seconds{instance="slow"}', values: 9x10}
      - {series: 'tensorops_disk_needed_bytes{instance="small"}', values: 100x40}
      - {series: 'tensorops_disk_used_bytes{instance="small"}', values: 40x40}
      - {series: 'tensorops_disk_free_bytes{instance="small"}', values: 59x40}
      - {series: 'tensorops_disk_needed_bytes{instance="fits"}', values: 100x40}
      - {series: 'tensorops_disk_used_bytes{instance="fits"}', values: 90x40}
      - {series: 'tensorops_disk_free_bytes{instance="fits"}', values: 10x40}
    alert_rule_test:
      - eval_time: 3m
        alertname: TensoropsDiskStalled
        exp_alerts:
          - exp_labels: {severity: critical, instance: stalled}
            exp_annotations: {summary: "The disk of stalled does not answer, and writes wait for it."}
      - {eval_time: 8m, alertname: TensoropsDiskStalled}
      - eval_time: 35m
        alertname: TensoropsDiskTooSmall
        exp_alerts:
          - exp_labels: {severity: warning, instance: small}
            exp_annotations: {summary: The disk of small is too small for its maps.}

  - name: lasting crowding counts, and one burst does not
    interval: 1m
    input_series:
      - {series: 'tensorops_refused_connections_total{instance="crowded"}', values: 0x20}
      - {series: 'tensorops_displaced_calls_total{instance="crowded"}', values: 0+3x20}
      - {series: 'tensorops_refused_connections_total{instance="burst"}', values: 0x10 500x10}
      - {series: 'tensorops_displaced_calls_total{instance="burst"}', values: 0x20}
    alert_rule_test:
      - eval_time: 12m
        alertname: TensoropsClientsCrowded
        exp_alerts:
          - exp_labels: {severity: warning, instance: crowded}
            exp_annotations: {summary: crowded keeps refusing connections or displacing slow calls.}

  - name: mirrors that stay behind, fall back or reload count, and one failover does not
    interval: 1m
    input_series:
      - {series: 'tensorops_mirror_lag_seconds{instance="ill"}', values: 0+60x30}
      - {series: 'tensorops_mirror_lag_seconds{instance="well"}', values: 0.3x19 20 0.3x9}
      - series: 'tensorops_mirror_fallbacks_total{instance="ill",cause="too_large"}'
        values: 0+5x30
      - series: 'tensorops_mirror_fallbacks_total{instance="well",cause="loading"}'
        values: 0x19 900x10
      - series: 'tensorops_mirror_fallbacks_total{instance="well",cause="unmirrored"}'
        values: 0+5x30
      - {series: 'tensorops_mirror_reloads_total{instance="ill"}', values: 0+1x30}
      - {series: 'tensorops_mirror_maps{instance="ill",state="loading"}', values: 2x30}
      - {series: 'tensorops_mirror_reloads_total{instance="well"}', values: 0x19 26x10}
      - {series: 'tensorops_mirror_maps{instance="well",state="serving"}', values: 26x30}
      - {series: 'tensorops_mirror_maps{instance="well",state="loading"}', values: 0x30}
    alert_rule_test:
      - eval_time: 20m
        alertname: TensoropsMirrorsBehind
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: The mirrors of ill do not keep up with Redis.}
      - eval_time: 20m
        alertname: TensoropsMirrorsFallingBack
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill, cause: too_large}
            exp_annotations: {summary: "ill reads mirrored maps from Redis: too_large."}
      - eval_time: 25m
        alertname: TensoropsMirrorsReloading
        exp_alerts:
          - exp_labels: {severity: warning, instance: ill}
            exp_annotations: {summary: ill keeps loading its mirrors again.}
