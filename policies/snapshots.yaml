# A fleet that defines one of these names replaces it. An agent that names no policy gets
# the `daily` of this file, without its drills.
snapshot_policies:
  none: {}
  hourly:
    every: 1h
    keep: {within: 24h, daily: 7}
    drill: {every: 24h, sample: 10%}
  daily:
    every: 24h
    keep: {daily: 7, weekly: 4}
    drill: {every: 7d, sample: 10%}
