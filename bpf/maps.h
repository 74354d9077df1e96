/* All state is here, so the source never changes with a policy and its digest is stable. */

#define MAX_ZONES 4096

BPF_F_TABLE("hash", u64, struct zone, zones, MAX_ZONES, BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", u64, struct counts, counts, MAX_ZONES, BPF_F_NO_PREALLOC);
BPF_F_TABLE("hash", u32, u64, links, MAX_ZONES, BPF_F_NO_PREALLOC); /* ifindex to zone */
BPF_LPM_TRIE(rules, struct rule_key, struct rule, 1 << 20);
BPF_TABLE("lru_hash", u64, struct dialer, dialers, 8192); /* by socket cookie */
BPF_TABLE("lru_hash", struct source, u64, sources, 8192); /* to socket cookie */
BPF_ARRAY(offsets, struct offsets, 1);
BPF_ARRAY(spare_taken, u64, 1);  /* Events that were sent past their zone's share, */
BPF_ARRAY(spare_credit, u64, 1); /* and how many may have been. */
BPF_RINGBUF_OUTPUT(ring, 1024);
