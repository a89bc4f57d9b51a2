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
