# Example rules for the metrics that the sweeper writes to sweep.metrics_file.
groups:
  - name: enroot-lifecycle
    rules:
      - alert: EnrootSweepStale
        expr: time() - enroot_lifecycle_last_good_sweep_timestamp_seconds > 7200
        for: 30m
        annotations:
          summary: "No good sweep on {{ $labels.instance }} for two hours"
          description: "Run `enroot-lifecycle sweep --dry-run` there to see why."
      - alert: EnrootDiskShortfall
        expr: enroot_lifecycle_shortfall_bytes > 0 or enroot_lifecycle_shortfall_inodes > 0
        for: 1h
        annotations:
          summary: "A disk on {{ $labels.instance }} stays full, and the sweeper may remove nothing more"
          description: "`enroot-lifecycle status` shows what holds the space."
      - alert: EnrootRemovalsFailing
        expr: increase(enroot_lifecycle_removal_failures_total[1h]) > 0
        for: 2h
        annotations:
          summary: "Something on {{ $labels.instance }} cannot be removed"
          description: "`enroot-lifecycle log` has the reason."
      - alert: EnrootEpilogsMissed
        expr: increase(enroot_lifecycle_leaks_total[1d]) > 50
        annotations:
          summary: "The sweeper on {{ $labels.instance }} is doing the epilog's work"
          description: "`enroot-lifecycle doctor` checks that the epilog is wired."
      - alert: EnrootPrecreatesRefused
        expr: >-
          sum(increase(enroot_lifecycle_precreates_total{result="refused"}[1h]))
          > 0.25 * sum(increase(enroot_lifecycle_precreates_total[1h])) + 10
        annotations:
          summary: "Over a quarter of the requests for a container are refused"
      - alert: EnrootLifecycleDisabled
        expr: enroot_lifecycle_disabled == 1
        for: 1d
        annotations:
          summary: "Nothing has been removed on {{ $labels.instance }} for a day: the disabled file exists"
      - alert: EnrootFallingBack
        expr: sum without (asker) (increase(enroot_lifecycle_fallbacks_total[1h])) > 5
        for: 30m
        annotations:
          summary: "Containers on {{ $labels.instance }} are unpacked one by one, and not made as overlays"
          description: "`enroot-lifecycle log` has the reason, and `doctor` checks the service."
      # Prometheus 3 stores the bound 60 as "60.0".
      - alert: EnrootContainersSlow
        expr: >-
          sum(increase(enroot_lifecycle_time_to_container_seconds_bucket{le="+Inf"}[1h]))
          - sum(increase(enroot_lifecycle_time_to_container_seconds_bucket{le=~"60(\\.0)?"}[1h]))
          > 0.25 * sum(increase(enroot_lifecycle_time_to_container_seconds_count[1h])) + 10
        for: 1h
        annotations:
          summary: "Over a quarter of the containers take more than a minute"
          description: "If the store has few hits, raise store.budget."
      - alert: EnrootNodesDiffer
        expr: >-
          count(count by (version, mode) (enroot_lifecycle_info)) > 1
          or count(count by (version) (enroot_lifecycle_part_info)) > 1
        for: 1d
        annotations:
          summary: "For a day the nodes have differed in version or cleanup.mode"
          description: "`enroot-lifecycle status --nodes` shows which."
