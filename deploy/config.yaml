# miraged's settings. Take the # off a setting to use it. Numbers shown are the defaults, and names
# and paths are examples. A relative path starts from this file's folder.
#
# `systemctl reload miraged` applies the first part. The second needs a restart, which sandboxes
# live through. Reloading a file with a mistake changes nothing, and the error gives the line.

# ---- Applied by a reload

# The most that one package proxy may cache.
#cache_size: 10 GiB

# The most that one run may log. Past this, the run is frozen.
#log_size: 4 GiB

# How many of a sandbox's kernel denials a second are itemised. The rest are counted.
#denial_rate: 100

# Finished runs are deleted, oldest first, past either bound. The ledger records each deletion.
#retention:
#  days: 180
#  size: 20 GiB

# Alerts are posted here as JSON, and retried until they arrive.
#webhook:
#  url: https://alerts.example.test/miraged
#  token_file: secrets/webhook-token  # Sent as a bearer token.
#  severity: warning                  # The least that is sent: notice, warning or critical.

# Parent cgroups whose children have no network until they are attached.
#watch: [/agents.slice]

# Patterns for cgroups that are recorded and sensed, but not contained.
#observe: [/system.slice/docker-*.scope]

# ---- Applied by a restart

# This host's name in its signatures. Set it before the first run. By default it is random.
#origin: lab.example.test/host1

# Where Prometheus scrapes. By default nothing listens.
#metrics: 127.0.0.1:9477

# PEM files of certificate authorities that the gate trusts, beside the system's.
#extra_roots: [company-ca.pem]

# An HTTP proxy that the gate's own connections go through.
#outbound_proxy: http://proxy.example.test:3128

# Other machines that cosign the ledger. With none, root on this host could rewrite the evidence.
#witnesses:
#  servers:
#    - url: https://witness.example.test
#      key: witness.example.test+5e90b3d1+BK...  # From `miraged witness --print-key`.
#  quorum: 1         # By default, more than half of the servers.
#  required: true    # No agent starts without a quorum, and runs freeze when it is lost...
#  freeze_after: 30  # ...for this many seconds.

# Has the TPM quote the ledger. It needs tpm2-tools.
#tpm:
#  tcti: device:/dev/tpmrm0
#  pcrs: [0, 1, 2, 3, 4, 5, 6, 7]

# Publishes the signed stream to NATS, for a collector. Give a user, a certificate, or both.
#fleet:
#  servers: ["tls://nats.example.test:4222"]
#  ca: nats-ca.pem  # By default, the system's roots.
#  user: host1
#  password_file: secrets/nats-password
#  certificate: host1.pem
#  key: secrets/host1.key

# The cache detector. Try a change on recorded traces first, with `miraged replay`.
#detection:
#  sensor: auto          # Hardware counters where there are any; or probe, or none.
#  # A notice: last-level misses a second, or the probe's mean time in nanoseconds.
#  miss_rate: 20000000
#  probe_time: 900
#  # A clocked sender meets all of these.
#  clock_score: 20
#  contrast: 1.4
#  cache_blur: 0.3
#  cpu_blur: 0.15
#  repetition: 0.55
#  # Its peer meets either of these.
#  listener_share: 0.15
#  lock_score: 5
#  # A busy cgroup is under-sampled when less than this share of its time is sampled.
#  coverage: 0.25
