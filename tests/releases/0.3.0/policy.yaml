format: 1
seed: 3
guards:
  warmup: 10%
  ramp: 4
  min_gap: 2
  max_skipped: 0.9
  min_density: 0.05
  backoff: true
rules:
- kind: rows
  layers:
  - '*'
  exclude:
  - head
  variance: 0.0
- kind: freeze
  layers:
  - stem
  after: 70%
  reason: It has settled.
- kind: freeze
  layers:
  - attention.out_proj
  after: 16
  clear_flags: true
- kind: periodic
  layers:
  - blocks.*.up
  until: 19
  fill: stale
  skip_every: 3
- kind: magnitude
  layers:
  - '*'
  exclude:
  - head
  after: 25%
  fill: none
  threshold: 0.5
- kind: fisher
  layers:
  - attention
  fill: none
  fraction: 0.2
  update_every: 3
- kind: branch_drop
  layers:
  - blocks.2
  rate: 0.4
- kind: highway
  layers:
  - rnn
  k: 4
  gamma: 0.0
predicted:
  time_saved: 0.1
source:
  run: 1
  model: Net
